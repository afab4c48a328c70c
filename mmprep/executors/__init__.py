"""Executors run jobs on worker processes that may hang or die, on this machine or on a Ray cluster."""

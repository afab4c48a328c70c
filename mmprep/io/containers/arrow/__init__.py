"""Batches and values are read from an Arrow file where they lie, as a manifest's rows and as media."""

"""Probing, planning and decoding of media. Knows no model."""

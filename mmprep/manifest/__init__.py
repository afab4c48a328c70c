"""Manifest files → rows → `Sample`."""

"""Rows and media files are removed from every version of a dataset, its caches and its reports."""

"""A version is handed over: as a dataset of its own, or as plain files."""

"""Media in a zip or a tar is found through an index of the archive, and is read where it lies."""

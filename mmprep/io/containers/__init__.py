"""A media file is read in place from the archive or the table that holds it."""

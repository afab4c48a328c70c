"""Values are read from a Parquet file in bounded memory, both as a manifest's rows and as media where it lies."""

"""Each public module here is named for a trainer, and gives it what its own hook wants."""

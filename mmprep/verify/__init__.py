"""A dataset's files are checked for damage, and its samples are compared with the model's own pipeline."""

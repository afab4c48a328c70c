"""A model's own pipeline is run here, so that the trial and `verify --reference` can compare with it."""

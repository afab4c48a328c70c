"""The settings of a build are read here, from recipes, flags and checkpoints."""

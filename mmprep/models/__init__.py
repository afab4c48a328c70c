"""A family holds what a line of models shares: the sizes of its media, its placeholders, positions and tensors."""

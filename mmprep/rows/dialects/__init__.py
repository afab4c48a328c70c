"""A dialect is a shape of row: a module with `SHAPES`, the sets of keys that it knows, and `read`."""

"""A dialect is a shape of row, and a module here reads each."""

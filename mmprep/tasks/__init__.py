"""A task says what is made of a row, from parsing it to its place in a batch."""

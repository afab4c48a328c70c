"""A key that nothing used is judged by the shape of its value and the words of its name."""

"""This is the only code that knows the published format, which docs/reference/format.md specifies."""

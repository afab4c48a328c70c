"""The dataset's folder. The only code that knows the format, which docs/format.md specifies."""

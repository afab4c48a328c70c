"""An input reads one format of manifest, and gives its rows as records."""

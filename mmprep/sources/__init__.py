"""An input reads one kind of manifest file, and gives its rows as records. It knows nothing of their meaning."""

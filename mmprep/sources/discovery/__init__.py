"""A folder, a glob or a hub dataset is resolved to the manifests and the splits that it holds."""

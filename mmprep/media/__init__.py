"""Media files are probed and decoded here, without any knowledge of a model."""

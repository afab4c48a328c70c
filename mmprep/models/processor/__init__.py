"""The processor family serves any checkpoint of transformers by running its own processor."""

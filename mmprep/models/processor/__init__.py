"""The processor family serves any checkpoint by running its own processor. Only `running` and `rope` import torch."""

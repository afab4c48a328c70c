"""These helpers know nothing of datasets: hashing, JSON values, units, registries, progress and arrays."""

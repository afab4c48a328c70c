"""Grouping samples into packs: pure functions on arrays. Each returns a pack number for every sample."""

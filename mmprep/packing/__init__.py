"""These pure functions on arrays group samples into packs."""

"""A build is run here, from its options to its summary."""

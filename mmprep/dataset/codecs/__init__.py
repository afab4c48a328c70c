"""A codec says how a decoded media item is stored in a shard. Its name is stored beside the item."""

"""Conversations and media plans become token ids, labels and positions."""

"""Conversations and media plans → token ids, labels and positions."""

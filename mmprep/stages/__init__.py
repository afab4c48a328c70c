"""The build: read, probe, plan, decode, tokenize, bucket, pack. docs/architecture.md shows how they fit."""

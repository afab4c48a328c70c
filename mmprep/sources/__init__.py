"""Manifests are found and read as records here, without any knowledge of what a row means."""

"""Bytes are found and read here, on disks, in object storage and over http(s)."""

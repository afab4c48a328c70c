"""A row's fields, in any of the dialects that people write, become a `ParsedRow`."""

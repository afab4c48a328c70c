"""These modules show what a published dataset holds, for `info`, `show`, `report`, `versions` and `diff`."""

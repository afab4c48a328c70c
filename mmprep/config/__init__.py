"""A recipe holds the settings of a build. `schema` declares them, and `loading` reads them from files and flags."""

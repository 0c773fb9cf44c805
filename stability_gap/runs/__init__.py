"""The stored format of a run: one record type, one reader and one writer."""

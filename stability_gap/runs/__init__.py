"""The stored format of a run: name, write, find and read."""

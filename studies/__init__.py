"""Published results that we reproduce, and our own studies, generated from stored runs."""

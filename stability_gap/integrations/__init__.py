"""A `GapCallback` for each trainer. Only its own module imports that trainer's package."""

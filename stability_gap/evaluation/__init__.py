"""Accuracy after an update: when, on which images, and at which weights."""

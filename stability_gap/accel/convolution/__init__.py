"""Evaluate convolutional networks with torch's own operations. Training is left as it is."""

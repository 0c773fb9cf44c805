"""The metrics, as pure NumPy functions of curves."""

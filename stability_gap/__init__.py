"""Measure, compare and explain the stability gap in continual learning."""

__version__ = "0.1.0"

"""Pooling and statistics over stored runs."""

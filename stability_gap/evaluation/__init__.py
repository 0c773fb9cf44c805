"""Accuracy after an update: the reference engine and the tuned one."""

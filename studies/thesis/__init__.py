"""The tables and figures of Obis (2025), from runs of this code."""

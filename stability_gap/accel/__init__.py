"""All compiled and low-precision code."""

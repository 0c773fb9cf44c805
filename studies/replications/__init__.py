"""Three works on mitigations, repeated from experiment files and set beside their results."""

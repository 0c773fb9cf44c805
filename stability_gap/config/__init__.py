"""The schema of the settings, a run's identity, and all contact with Hydra."""

"""Files, random streams, checks of values and the machine. Nothing here knows what a run is."""

"""Name the cause of a gap by paired experiments at its switch, and try the remedy."""

"""What the commands share: flags, and their output in the terminal."""

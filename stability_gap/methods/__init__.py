"""What one update trains on."""

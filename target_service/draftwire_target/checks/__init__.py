"""What a target checks on its own device before it serves."""

"""What the draft and target services share."""

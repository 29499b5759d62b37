"""The target service: verifies token trees with the served model."""

"""Loads a target's model and settings."""

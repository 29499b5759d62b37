"""Starts the services as processes, and keeps them running."""

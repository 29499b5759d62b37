"""The HTTP APIs: JSON into GenerateRequests, and their events into JSON."""

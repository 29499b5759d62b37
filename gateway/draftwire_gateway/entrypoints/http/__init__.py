"""The OpenAI-compatible front: JSON into GenerateRequests, and their events into JSON."""

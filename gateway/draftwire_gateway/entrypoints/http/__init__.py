"""The OpenAI-compatible API: JSON into GenerateRequests, and their events into JSON."""

"""How each model family writes its reasoning and its tool calls, as data."""

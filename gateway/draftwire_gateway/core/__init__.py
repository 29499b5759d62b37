"""The sequence, the scheduler and the engine loop."""

"""The layers that model families and draft heads are made of, on any kernel backend."""

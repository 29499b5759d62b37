"""Tensor parallelism: one model over several processes, which are its ranks."""

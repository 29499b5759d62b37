"""Runs a model for the draft and target services: loading, layers, paged KV and kernels."""

"""Quantized weights: one packed form, and the formats that are read into it."""

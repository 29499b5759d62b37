"""Detokenizing, stop strings, logprobs and tool calls."""

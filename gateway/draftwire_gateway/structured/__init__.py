"""Structured output: compiled grammars and their token masks."""

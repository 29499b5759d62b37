"""Holds a custom tool's input to its grammar, within the syntax of a tool call."""

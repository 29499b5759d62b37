"""The commands' flags, and the forms in which vLLM takes them."""

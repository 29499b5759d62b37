"""OpenAI's Completions and Chat Completions, and vLLM's routes beside them."""

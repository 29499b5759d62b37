"""GGUF files, read as the Hugging Face checkpoints that they were converted from."""

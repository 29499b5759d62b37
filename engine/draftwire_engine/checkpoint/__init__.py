"""Opens a checkpoint, in any format, and reads its config, tensors and tokenizer."""

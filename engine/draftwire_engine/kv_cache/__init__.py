"""Which sequence holds which page of the KV cache, and how many pages there are."""

"""What a page of the KV cache holds, for each kind of layer."""

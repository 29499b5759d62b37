"""Chat templates, tokenizing and validation, which give one frozen request."""

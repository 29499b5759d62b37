"""The work of `draftwire bench`, which times a server one request at a time or under load."""

"""The work of `draftwire run-batch`, and the files that it reads and writes."""

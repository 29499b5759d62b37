"""The files that `draftwire run-batch` reads and writes."""

"""One model over several processes, which are its ranks."""

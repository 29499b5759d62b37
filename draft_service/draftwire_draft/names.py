"""The drafters that are named by a word, and not by a checkpoint of their own."""

AUTO = "auto"  # See auto.py.
MTP = "mtp"
NGRAM = "ngram"  # No model.

"""The drafters that are named by a word, and not by a checkpoint of their own."""

AUTO = "auto"  # MTP if the target has a layer that loads, and otherwise NGRAM.
MTP = "mtp"
NGRAM = "ngram"

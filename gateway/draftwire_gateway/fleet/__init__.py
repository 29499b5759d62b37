"""The workers that a gateway has: finding them, judging them, and sharing requests out."""

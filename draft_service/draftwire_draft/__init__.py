"""The draft service: guesses token trees."""

"""The draft service: proposes token trees."""

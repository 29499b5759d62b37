"""How much to speculate, and getting each round its draft trees."""

"""The ways to grow a token tree with a draft model or head. `interface.py` compares them."""

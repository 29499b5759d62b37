"""Fits a chat to what its chat template can show, which is learnt by probing the template."""

"""Lets a draft model of one tokenizer draft for a target of another, by way of their text."""

"""The gateway: takes requests, runs the rounds and streams the text."""

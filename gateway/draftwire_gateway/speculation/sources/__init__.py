"""Draft tokens that need no model, and their merging with a drafter's tree."""

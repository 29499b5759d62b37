"""The target's client and the drafter's."""

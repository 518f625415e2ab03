"""Turns requests into tokens. Knows nothing of groups, rewards or training."""

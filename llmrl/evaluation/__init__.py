"""Scores on held-out prompts, and their statistics."""

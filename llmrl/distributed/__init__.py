"""Ranks, and where the weights live on them."""

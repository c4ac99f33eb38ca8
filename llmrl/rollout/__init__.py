"""Samples episodes from a policy."""

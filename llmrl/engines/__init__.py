"""Engines turn token ids into more token ids."""

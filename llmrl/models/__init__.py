"""Runs transformers models over packed layouts, without any model code of its own."""

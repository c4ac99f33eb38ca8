"""Recurrent and convolution layers over packed sequences."""

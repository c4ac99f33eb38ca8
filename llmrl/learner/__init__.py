"""Micro-batches, their gradients, and the optimizer."""

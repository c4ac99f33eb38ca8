"""The training loop, and the two ways of making its targets."""

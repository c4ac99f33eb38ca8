"""Methods that learn small neural networks."""

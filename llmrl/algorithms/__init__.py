"""From scored groups to targets, and from targets to a loss."""

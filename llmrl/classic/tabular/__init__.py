"""Methods that keep a table entry for each state."""

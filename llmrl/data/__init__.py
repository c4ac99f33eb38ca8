"""From the user's rows to tasks."""

"""Programs that own their loop, and call the policy as they would any chat model."""

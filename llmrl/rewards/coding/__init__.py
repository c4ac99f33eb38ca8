"""`code_reward`: from a reply and a row's tests to a score, by way of a sandbox."""

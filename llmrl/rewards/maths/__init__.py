"""How `math_reward` finds a reply's answer and compares it with the gold."""

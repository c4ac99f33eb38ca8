"""`Judge`: a model that scores replies against a rubric."""

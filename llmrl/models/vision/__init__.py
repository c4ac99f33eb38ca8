"""From pictures to the features that a language model reads in place of placeholder tokens."""

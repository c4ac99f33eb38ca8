"""The engine that shares prefixes in its KV cache."""

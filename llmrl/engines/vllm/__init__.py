"""Generation through vLLM servers."""

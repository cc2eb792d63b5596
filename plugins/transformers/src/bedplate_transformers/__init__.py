"""The fallback: runs the causal language models that transformers has and Bedplate lacks."""

"""`/v1/messages` and its `count_tokens`, in Anthropic's format."""

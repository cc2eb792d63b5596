"""OpenAI's requests and replies, whether they come over HTTP or from a file."""

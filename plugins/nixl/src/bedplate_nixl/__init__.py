"""The `nixl` KV connector for Bedplate."""

"""The `structured` plugin: answers that match a schema, a regex or one of some choices."""

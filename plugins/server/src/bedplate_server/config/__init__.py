"""What `bedplate serve` is told: by its flags, and by a TOML or YAML file."""

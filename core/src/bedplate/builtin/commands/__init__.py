"""The commands that ship with the core. Each is an entry point in `bedplate.commands`."""

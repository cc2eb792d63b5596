"""Plugins that ship with the core. They have no privilege, and import only public names."""

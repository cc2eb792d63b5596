"""Keeps a server's models running: their memory, their sleeps and their restarts."""

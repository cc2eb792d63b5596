"""Requests from one file, and their replies to another."""

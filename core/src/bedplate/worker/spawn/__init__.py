"""A worker in a child process."""

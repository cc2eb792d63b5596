"""Sharded checkpoints: the weights as a device packed them, in parts for each rank."""

"""`bedplate batch`: runs a JSON Lines file of requests, and writes their replies to another."""

"""What the plugins for Ascend chips share. It is theirs alone: no name here is public."""

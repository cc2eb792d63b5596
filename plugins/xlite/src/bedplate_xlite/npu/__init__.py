"""Ascend A2 and A3 chips as a Bedplate device."""

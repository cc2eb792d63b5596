"""The ids of the SDK's storage formats."""

ND = 2
"""Plain."""
NZ = 29
"""Tiles of 16 × 16, which the matrix unit reads without rearranging."""

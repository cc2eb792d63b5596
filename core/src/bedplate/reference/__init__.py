"""Ops and a cache in plain torch: the fallback for any device, and the oracle for the others."""

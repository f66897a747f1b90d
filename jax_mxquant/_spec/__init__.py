"""Formats, schemes and requests: data only."""

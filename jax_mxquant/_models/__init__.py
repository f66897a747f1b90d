"""Whole models: their weights are found in the jaxpr, and followed to their products."""

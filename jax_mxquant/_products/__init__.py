"""The public products, and their recipes."""

"""The ways to walk memory, and the one choice between them."""

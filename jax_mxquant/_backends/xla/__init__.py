"""Pure JAX: runs everywhere, and is written for the vectorizer of XLA's CPU backend.

Each pass has to fuse into loops that LLVM vectorizes; a loop that it gives up on is ten times
slower.
"""

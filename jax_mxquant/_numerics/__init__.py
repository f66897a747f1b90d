"""The arithmetic of MX, which every backend written in Python shares."""

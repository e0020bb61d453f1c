"""Algorithms, as pure functions from rank, size and root to a schedule. p is the size."""

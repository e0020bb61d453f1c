"""Transformers that are fitted to the rows of all ranks."""

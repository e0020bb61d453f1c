"""Compresses data on the wire, for compress=."""

"""Synchronises the ranks' parameters, by averaging or through a parameter server."""

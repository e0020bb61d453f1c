"""Keeping the ranks' parameters in step: by averaging, or through a parameter server."""

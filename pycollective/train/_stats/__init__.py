"""Metrics and quantiles over the rows of all ranks."""

"""Distributed L-BFGS."""

"""The collectives on values that the compiled core cannot take as they are, a family to a file.

Broadcast, scatter, the gathers, send and recv are compiled for every value: see csrc/core.
"""

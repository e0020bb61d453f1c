"""The collectives on values that the compiled core cannot take as they are, a family to a file."""

"""The collectives on arrays that live on a GPU."""

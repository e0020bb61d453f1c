"""Sets up the transports. The code that moves their bytes is in csrc/transports."""

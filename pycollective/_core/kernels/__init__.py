"""The reduction kernels, one compiled module for each instruction set."""

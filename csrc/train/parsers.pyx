# cython: boundscheck=False, initializedcheck=False
"""The compiled parsers of sparse data files."""

include "scanning.pxi"
include "sparse_rows.pxi"

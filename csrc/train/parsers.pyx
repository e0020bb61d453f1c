# cython: boundscheck=False, initializedcheck=False
"""The compiled parsers of data files."""

include "scanning.pxi"
include "sparse_rows.pxi"
include "table_rows.pxi"

# cython: boundscheck=False, initializedcheck=False
"""The inner loops of gradient boosting.

Whatever is summed over rows is an integer, so that no sum depends on how the rows are divided.
"""

cimport cython
cimport numpy as cnp
from cython cimport floating
from libc.math cimport INFINITY, M_LOG2E, copysign, exp, fabs, isnan, log
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint16_t, uint64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memmove, memset

from heapq import heappop, heappush

import numpy as np

cnp.import_array()

ctypedef fused bin_t:  # two bytes where a feature has more than 255 categories
    uint8_t
    uint16_t


cdef struct Sums:  # a slot of a histogram
    int64_t gradient
    int64_t hessian
    int64_t rows


include "tree_losses.pxi"
include "tree_bins.pxi"
include "tree_rows.pxi"
include "tree_splits.pxi"
include "tree_growth.pxi"
include "tree_walk.pxi"

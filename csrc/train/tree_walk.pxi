# Prediction. Tree t belongs to output t modulo the number of outputs. Trees are added in order.

cdef packed struct Node:
    double value  # a leaf's prediction, the greatest value that goes left, or a set's start
    int32_t column  # -1 in a leaf
    int32_t left  # counted from the tree's root; the right child comes next
    uint8_t missing_left
    double gain
    int64_t rows
    uint16_t set_bytes  # of the bits of the categories that go left; 0 in a split on a number


cdef inline double leaf_value(
    const Node* tree, const uint8_t* sets, const floating* row
) noexcept nogil:
    cdef const Node* node = tree
    cdef double value
    cdef bint left
    while node.column >= 0:
        value = row[node.column]
        if node.set_bytes:
            left = 0 <= value < 8 * node.set_bytes
            left = left and has_bit(sets + <int64_t>node.value, <int>value)
        else:
            left = (value <= node.value) | ((value != value) & node.missing_left)
        node = tree + node.left + 1 - left
    return node.value


def walk_dense(
    const Node[::1] nodes,
    const int64_t[::1] roots,
    const uint8_t[::1] sets,
    const floating[:, ::1] X,
    double[:, :] scores,
):
    """Adds each tree's prediction for each row to `scores`, which has a row for each output."""
    cdef Py_ssize_t block, tree, output, i
    with nogil:
        for block in range((X.shape[0] + 255) // 256):
            for tree in range(roots.shape[0]):
                output = tree % scores.shape[0]
                for i in range(256 * block, min(256 * block + 256, X.shape[0])):
                    scores[output, i] += leaf_value(&nodes[roots[tree]], &sets[0], &X[i, 0])


def walk_sparse(
    const Node[::1] nodes,
    const int64_t[::1] roots,
    const uint8_t[::1] sets,
    const double[::1] values,
    const int64_t[::1] columns,
    const int64_t[::1] starts,
    Py_ssize_t width,
    double[:, :] scores,
):
    """Does `walk_dense` for CSR rows."""
    cdef double[::1] row = np.zeros(width)
    cdef Py_ssize_t tree, output, i, j
    with nogil:
        for i in range(starts.shape[0] - 1):
            for j in range(starts[i], starts[i + 1]):
                row[columns[j]] += values[j]
            for tree in range(roots.shape[0]):
                output = tree % scores.shape[0]
                scores[output, i] += leaf_value(&nodes[roots[tree]], &sets[0], &row[0])
            for j in range(starts[i], starts[i + 1]):
                row[columns[j]] = 0

# Parsers of the sparse formats of LIBSVM and ytk-learn.

from libc.stdlib cimport qsort

cdef struct Entry:
    int64_t index
    double value


cdef int by_index(const void* a, const void* b) noexcept nogil:
    cdef int64_t difference = (<Entry*>a).index - (<Entry*>b).index
    return (difference > 0) - (difference < 0)


cdef inline bint ends_word(unsigned char c) noexcept:
    return is_blank(c) or is_line_end(c) or c == c'#'


cdef str word_at(Text p, unsigned char separator=0):
    cdef Text stop = p
    while not ends_word(stop[0]) and stop[0] != separator:
        stop += 1
    return shown(p, stop)


cdef class SparseParser(Parser):
    cdef Buffer labels, starts, indices, values, entries
    cdef readonly int64_t lowest, highest

    def __cinit__(self):
        self.labels, self.starts, self.entries = Buffer(), Buffer(), Buffer()
        self.indices, self.values = Buffer(), Buffer()
        self.starts.add_int64(0)
        self.lowest, self.highest = 1, -1

    def take_labels(self):
        return self.labels.take(np.float64)

    def take_matrix(self):
        """Returns CSR's three arrays."""
        take = self.values.take(np.float64), self.indices.take(np.int32)
        return *take, self.starts.take(np.int64)

    cdef str feature(self, int64_t index):
        return f"index {index}"

    cdef int end_row(self, double label) except -1:
        """Sorts the entries, and keeps those that are not zero."""
        cdef Entry* entries = <Entry*>self.entries.data
        cdef Py_ssize_t count = self.entries.used // sizeof(Entry), kept = 0, i
        cdef int32_t* indices = <int32_t*>self.indices.extend(4 * count)
        cdef double* values = <double*>self.values.extend(8 * count)
        for i in range(1, count):
            if entries[i].index <= entries[i - 1].index:
                qsort(entries, count, sizeof(Entry), by_index)
                break
        for i in range(count):
            if i and entries[i].index == entries[i - 1].index:
                raise ValueError(f"{self.feature(entries[i].index)} appears twice")
            indices[kept], values[kept] = entries[i].index, entries[i].value
            kept += entries[i].value != 0
        if count:
            self.lowest = min(self.lowest, entries[0].index)
            self.highest = max(self.highest, entries[count - 1].index)
        self.indices.used -= 4 * (count - kept)
        self.values.used -= 8 * (count - kept)
        self.entries.used = 0
        self.starts.add_int64(self.values.used // 8)
        return self.labels.add_double(label)


cdef class LibsvmParser(SparseParser):
    cdef int64_t most
    cdef bint labelled

    def __init__(self, int64_t most, bint labelled):
        """`most` is the highest index allowed. Unless `labelled`, a line may lack its label."""
        self.most, self.labelled = most, labelled

    cdef Text row(self, Text p, Text end) except? NULL:
        cdef double label = NAN
        cdef Text stop
        p = skip_blanks(p)
        if ends_word(p[0]):
            return next_line(p, end)
        stop = scan_number(p, &label, c'.')
        if stop != NULL and ends_word(stop[0]):
            p = skip_blanks(stop)
        elif stop == NULL or stop[0] != c':':
            raise ValueError(f"the label {word_at(p)} is not a finite number")
        elif self.labelled:
            raise ValueError(f"there is no label before {word_at(p)}")
        if end - p > 4 and memcmp(p, b"qid:", 4) == 0:
            while not ends_word(p[0]):
                p += 1
            p = skip_blanks(p)
        while not ends_word(p[0]):
            p = skip_blanks(self.pair(p))
        self.end_row(label)
        return next_line(p, end)

    cdef inline Text pair(self, Text start) except NULL:
        cdef Entry* entry = <Entry*>self.entries.extend(sizeof(Entry))
        cdef int64_t index = 0
        cdef Text p = start
        while is_digit(p[0]):
            index = min(index * 10 + (p[0] - 48), 1000000000000)
            p += 1
        if p == start or p[0] != c':':
            raise ValueError(f"{word_at(start)} is not index:value with a whole index, 0 or more")
        if index > self.most:
            raise ValueError(f"the feature index {shown(start, p)} is above the limit of {self.most}")
        entry.index = index
        p = scan_number(p + 1, &entry.value, c'.')
        if p == NULL or not ends_word(p[0]):
            raise ValueError(f"the value in {word_at(start)} is not a finite number")
        return p


cdef inline bint is_divider(Text p) noexcept:
    return p[0] == c'#' and p[1] == c'#' and p[2] == c'#'


cdef Text after_divider(Text p, str what) except NULL:
    p = skip_blanks(p)
    if not is_divider(p):
        raise ValueError(f"### must follow the {what}, as in weight###label###name:value,...")
    return skip_blanks(p + 3)


cdef int check_initial_scores(Text start) except -1:
    cdef Text p = start
    cdef double score
    while not is_line_end(p[0]):
        p = scan_number(p, &score, c'.')
        if p == NULL or not (p[0] == c',' or is_blank(p[0]) or is_line_end(p[0])):
            raise ValueError(
                f"the fourth field, at {word_at(start)}, must be the last, and hold only numbers"
            )
        p = skip_blanks(p)
        p = skip_blanks(p + (p[0] == c','))
    return 0


cdef class YtkParser(SparseParser):
    cdef Buffer weights
    cdef readonly Vocabulary vocabulary
    cdef Py_ssize_t label_width

    def __init__(self, Py_ssize_t label_width):
        """A label has `label_width` numbers: several if it is one-hot. With 0 it is not read."""
        self.weights, self.vocabulary, self.label_width = Buffer(), Vocabulary(), label_width

    def take_weights(self):
        return self.weights.take(np.float64)

    cdef str feature(self, int64_t index):
        cdef int64_t* starts = <int64_t*>self.vocabulary.starts.data
        cdef Text text = <Text>self.vocabulary.text.data
        return f"the feature {shown(text + starts[index], text + starts[index + 1] - 1)}"

    cdef Text row(self, Text p, Text end) except? NULL:
        cdef double weight, label = NAN
        cdef Text stop
        p = skip_blanks(p)
        if ends_word(p[0]) and not is_divider(p):
            return next_line(p, end)
        stop = scan_number(p, &weight, c'.')
        if stop == NULL or not ends_word(stop[0]):
            raise ValueError(f"the weight {word_at(p)} is not one finite number")
        if weight < 0:
            raise ValueError(f"the weight {weight} is negative")
        p = after_divider(stop, "weight")
        if self.label_width:
            p = self.label(p, &label)
        else:
            while p[0] != c'#' and not is_line_end(p[0]):
                p += 1
        p = after_divider(p, "label")
        while not is_line_end(p[0]) and not is_divider(p):
            p = self.pair(p)
        if is_divider(p):
            check_initial_scores(skip_blanks(p + 3))
        self.weights.add_double(weight)
        self.end_row(label)
        return next_line(p, end)

    cdef Text label(self, Text start, double* out) except NULL:
        """Parses one number, or a one-hot label as the position of its 1."""
        cdef Text p = start
        cdef Py_ssize_t count = 0, ones = 0, zeros = 0, hot = 0
        while True:
            p = scan_number(p, out, c'.')
            if p == NULL or not (p[0] == c',' or ends_word(p[0])):
                raise ValueError(f"the label {word_at(start)} is not a finite number")
            if out[0] == 1:
                ones, hot = ones + 1, count
            zeros += out[0] == 0
            count += 1
            p = skip_blanks(p)
            if p[0] != c',':
                break
            p = skip_blanks(p + 1)
        if count != self.label_width:
            raise ValueError(
                f"the label {shown(start, p)} has length {count}, but the first row's has "
                f"{self.label_width}"
            )
        if count > 1:
            if ones != 1 or zeros != count - 1:
                raise ValueError(f"the label {shown(start, p)} is not one-hot: one 1, and else 0")
            out[0] = hot
        return p

    cdef Text pair(self, Text start) except NULL:
        cdef Entry* entry = <Entry*>self.entries.extend(sizeof(Entry))
        cdef Text stop = start
        cdef Text colon = start  # the last one, since a name may hold others
        cdef Text p
        while stop[0] != c',' and not is_line_end(stop[0]) and not is_divider(stop):
            if stop[0] == c':':
                colon = stop
            elif stop[0] == 0:
                raise ValueError("it holds a NUL byte")
            stop += 1
        if colon == start:
            raise ValueError(f"{shown(start, stop)} is not name:value")
        p = scan_number(skip_blanks(colon + 1), &entry.value, c'.')
        if p == NULL or skip_blanks(p) != stop:
            raise ValueError(f"the value in {shown(start, stop)} is not a finite number")
        while is_blank((colon - 1)[0]):
            colon -= 1
        entry.index = self.vocabulary.find(start, colon - start, True)
        return skip_blanks(stop + (stop[0] == c','))

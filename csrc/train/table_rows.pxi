# The parser of rows of delimited cells, quoted as in RFC 4180.

MISSING = frozenset(b"|?|na|n/a|#n/a|<na>|nan|-nan|null|none|\\n".split(b"|"))

cdef enum:
    SKIP = -1
    LABEL = -2
    UNNAMED = -3  # must be empty

ROLES = {"skip": SKIP, "label": LABEL, "unnamed": UNNAMED}


cdef struct Cell:
    Text start
    Text stop


cdef class TableParser(Parser):
    cdef Buffer cells, values, labels, label_numbers
    cdef readonly Vocabulary vocabulary  # of the labels as they are written
    cdef readonly dict first_decimals  # kind -> (part, line, text) of its first number
    cdef readonly dict words  # a label that is no number -> (part, line) of its first row
    cdef readonly Py_ssize_t rows
    cdef readonly bint has_codes  # labels such as 007, which a number would not keep
    cdef Py_ssize_t width, least, part
    cdef int32_t[::1] roles
    cdef list titles
    cdef unsigned char delimiter
    cdef bint seen[3]

    def __init__(self, Py_ssize_t width):
        self.cells, self.values = Buffer(), Buffer()
        self.labels, self.label_numbers = Buffer(), Buffer()
        self.vocabulary, self.first_decimals, self.words, self.width = Vocabulary(), {}, {}, width

    def begin(self, Py_ssize_t part, str delimiter, list roles, list titles):
        """`roles` has, for each cell of a row, its column of the matrix or one of ROLES."""
        self.part, self.delimiter, self.titles = part, ord(delimiter), titles
        self.roles = np.array(roles, np.int32)
        self.least = len(roles)
        while self.least and roles[self.least - 1] == UNNAMED:
            self.least -= 1

    def take(self):
        """Returns X, the labels as numbers (NaN for text), and their indices in `vocabulary`."""
        values = self.values.take(np.float64).reshape(self.rows, self.width)
        return values, self.labels.take(np.float64), self.label_numbers.take(np.int32)

    cdef inline bint is_padding(self, unsigned char c) noexcept:
        return is_blank(c) and c != self.delimiter

    cdef Text row(self, Text p, Text end) except? NULL:
        cdef Cell* cell
        cdef int64_t inner_lines = 0
        cdef bint filled = False
        self.cells.used = 0
        while True:
            cell = <Cell*>self.cells.extend(sizeof(Cell))
            while self.is_padding(p[0]):
                p += 1
            cell.start = p
            if p[0] == c'"':
                cell.start = p = p + 1
                while p < end and (p[0] != c'"' or p[1] == c'"'):
                    inner_lines += p[0] == c'\n' or (p[0] == c'\r' and p[1] != c'\n')
                    p += 1 + (p[0] == c'"')
                if p >= end:
                    return NULL
                cell.stop = p
                p += 1
                while self.is_padding(p[0]):
                    p += 1
                if p[0] != self.delimiter and not is_line_end(p[0]):
                    raise ValueError(f"text follows the quotes around {shown(cell.start, cell.stop)}")
            else:
                while p[0] != self.delimiter and not is_line_end(p[0]):
                    p += 1
                cell.stop = p
            while cell.start < cell.stop and is_blank(cell.start[0]):
                cell.start += 1
            while cell.start < cell.stop and is_blank((cell.stop - 1)[0]):
                cell.stop -= 1
            filled |= cell.start < cell.stop
            if p[0] != self.delimiter:
                break
            p += 1
        if filled:
            self.store(<Cell*>self.cells.data, self.cells.used // sizeof(Cell))
        self.line += inner_lines
        return next_line(p, end)

    cdef int store(self, Cell* cells, Py_ssize_t count) except -1:
        cdef double* values = <double*>self.values.extend(8 * self.width)
        cdef Py_ssize_t i
        cdef int32_t role
        while count > self.least and cells[count - 1].start == cells[count - 1].stop:
            count -= 1
        if count != self.least:
            raise ValueError(f"it has {count} field{'s' * (count != 1)}, but the table has {self.least}")
        for i in range(count):
            role = self.roles[i]
            if role == LABEL:
                self.label(cells[i])
            elif role == UNNAMED and cells[i].start < cells[i].stop:
                raise ValueError(f"field {i + 1} holds a value, but its column has no name")
            elif role >= 0 and not self.number(cells[i], &values[role]):
                values[role] = NAN
                text = (<const char*>cells[i].start)[:cells[i].stop - cells[i].start]
                if text.lower() not in MISSING:
                    raise ValueError(
                        f"{shown(cells[i].start, cells[i].stop)} in column {self.titles[i]!r} is "
                        "not a finite number"
                    )
        self.rows += 1
        return 0

    cdef inline bint number(self, Cell cell, double* out) except -1:
        cdef Text mark, first
        cdef int kind = 0
        cdef bint comma = self.delimiter != c',' or cell.stop[0] != c','
        if cell.start == cell.stop or scan_number(cell.start, out, comma, &mark) != cell.stop:
            return False
        if mark == NULL:
            return True
        if mark[0] == c',':
            first = cell.start + (not is_digit(cell.start[0]))
            kind = 1 + (cell.stop - mark == 4 and 1 <= mark - first <= 3 and first[0] != c'0')
        if not self.seen[kind]:
            self.seen[kind] = True
            name = ("point", "comma", "comma or thousands")[kind]
            self.first_decimals[name] = self.part, self.line, shown(cell.start, cell.stop)
        return True

    cdef int label(self, Cell cell) except -1:
        cdef Py_ssize_t size = cell.stop - cell.start, known = self.vocabulary.count
        cdef int32_t number = self.vocabulary.find(cell.start, size, True)
        cdef double value
        if size == 0:
            raise ValueError("the label is empty")
        if not self.number(cell, &value):
            value = NAN
            if number == known:
                text = (<const char*>cell.start)[:size]
                if b"\0" in text:
                    raise ValueError("it holds a NUL byte")
                self.words[text] = self.part, self.line
        elif (cell.start[0] == c'0' and is_digit(cell.start[1])) or (size > 15 and abs(value) >= 2.0**53):
            self.has_codes |= (<const char*>cell.start)[:size].isdigit()
        self.label_numbers.add_int32(number)
        return self.labels.add_double(value)

# The parser of rows of delimited cells, quoted as in RFC 4180.
#
# Arrow's CSV reader takes 1.5 to 1.8 times as long on numbers. It also lacks line numbers, blanks
# around quotes, aligned columns and rows with spare delimiters.

cdef enum:
    SKIP = -1
    UNNAMED = -2  # must be empty
    TEXT = -3  # and below, for each further column of text

ROLES = {"skip": SKIP, "unnamed": UNNAMED, "text": TEXT}


cdef struct Cell:
    Text start
    Text stop
    unsigned char escape  # what stands before each of its quotes, or 0 if it has none


cdef bytes text_of(Cell cell):
    text = (<const char*>cell.start)[:cell.stop - cell.start]
    return text.replace(bytes([cell.escape, c'"']), b'"') if cell.escape else text


cdef class CellSplitter(Parser):
    """The delimiter " " is any run of blanks, and "  " is a tab or a run of two or more.

    With `backslashes`, a quote may also be escaped by one, as R's write.table does.
    """

    cdef Buffer cells
    cdef unsigned char delimiter
    cdef unsigned char escape  # beside the quote itself
    cdef bint wide, filled
    cdef int64_t inner_lines

    def __cinit__(self):
        self.cells = Buffer()

    def use(self, str delimiter, bint backslashes):
        self.escape = c'\\' if backslashes else c'"'
        self.delimiter, self.wide = ord(delimiter[0]), len(delimiter) > 1

    def record(self, bytes text, Py_ssize_t at):
        """Returns the cells at `at` and their end, or None if `text` ends inside quotes."""
        cdef Text start = text
        cdef Text end = start + len(text)
        cdef Text p = self.split(start + at, end, self.wide)
        cdef Cell* cells = <Cell*>self.cells.data
        if p == NULL:
            return None
        return [text_of(cells[i]) for i in range(self.count())], next_line(p, end) - start

    cdef inline Py_ssize_t count(self) noexcept:
        return self.cells.used // sizeof(Cell)

    cdef inline Text skip_padding(self, Text p) noexcept:
        while p[0] == c' ' or (p[0] == c'\t' and self.delimiter != c'\t'):
            p += 1
        return p

    cdef inline Text quoted(self, Text p, Text end, Cell* cell) except? NULL:
        cell.start = p = p + 1
        while p < end and (p[0] != c'"' or p[1] == c'"'):
            self.inner_lines += p[0] == c'\n' or (p[0] == c'\r' and p[1] != c'\n')
            if p[1] == c'"' and (p[0] == c'"' or p[0] == self.escape):
                cell.escape = p[0]
                p += 1
            p += 1
        if p >= end:
            return NULL
        cell.stop = p
        p = self.skip_padding(p + 1)
        delimited = p > cell.stop + 1 + self.wide if self.delimiter == c' ' else p[0] == self.delimiter
        if not delimited and not is_line_end(p[0]):
            raise ValueError(f"text follows the quotes around {shown(cell.start, cell.stop)}")
        return p

    cdef Text split(self, Text p, Text end, bint wide) except? NULL:
        """Finds a record's cells. Returns its line end, or NULL if `end` comes inside quotes."""
        cdef unsigned char delimiter = self.delimiter
        cdef Cell* cell
        self.cells.used, self.inner_lines, self.filled = 0, 0, False
        while True:
            cell = <Cell*>self.cells.extend(sizeof(Cell))
            cell.start = p = self.skip_padding(p)
            cell.escape = 0
            if p[0] == c'"':
                p = self.quoted(p, end, cell)
                if p == NULL:
                    return NULL
            elif delimiter == c' ':
                while not is_line_end(p[0]) and p[0] != c'\t':
                    if p[0] == c' ' and (not wide or is_blank(p[1])):
                        break
                    p += 1
                cell.stop = p
                p = skip_blanks(p)
            else:
                while p[0] != delimiter and not is_line_end(p[0]):
                    p += 1
                cell.stop = p
            while cell.start < cell.stop and is_blank(cell.start[0]):
                cell.start += 1
            while cell.start < cell.stop and is_blank((cell.stop - 1)[0]):
                cell.stop -= 1
            self.filled |= cell.start < cell.stop
            if is_line_end(p[0]):
                return p
            p += delimiter != c' '


cdef class TextCells:
    """A column of text, as its distinct values and a code for each row."""

    cdef Vocabulary vocabulary
    cdef Buffer codes

    def __init__(self):
        self.vocabulary, self.codes = Vocabulary(), Buffer()

    def take(self):
        return self.vocabulary.names(), self.codes.take(np.int32)

    cdef int add(self, Cell cell) except -1:
        cdef Py_ssize_t size = cell.stop - cell.start, known = self.vocabulary.count
        if cell.escape:
            text = text_of(cell)
            self.codes.add_int32(self.vocabulary.find(text, len(text), True))
        else:
            self.codes.add_int32(self.vocabulary.find(cell.start, size, True))
        if self.vocabulary.count > known and memchr(cell.start, 0, size):
            raise ValueError("it holds a NUL byte")
        return 0


cdef class TableParser(CellSplitter):
    cdef Buffer values, lines
    cdef Vocabulary missing
    cdef readonly list texts
    cdef readonly TextCells labels
    cdef readonly set odd  # the columns of the matrix that met something other than a number
    cdef readonly list parts  # (first row, part) of each split
    cdef Py_ssize_t width, least, label, rows
    cdef int32_t[::1] roles
    cdef unsigned char mark

    def __init__(self, Py_ssize_t width, Py_ssize_t texts, str mark, bytes missing):
        """It reads `width` columns of numbers with this decimal mark, and `texts` of text."""
        self.values, self.lines, self.missing = Buffer(), Buffer(), Vocabulary(missing)
        self.texts, self.labels = [TextCells() for _ in range(texts)], TextCells()
        self.width, self.mark, self.odd, self.parts = width, ord(mark), set(), []

    def begin(self, Py_ssize_t part, str delimiter, bint backslashes, list roles, label):
        """`roles` has, for each cell of a row, its column of the matrix or one of ROLES."""
        self.use(delimiter, backslashes)
        self.parts.append((self.rows, part))
        self.roles, self.label = np.array(roles, np.int32), -1 if label is None else label
        self.least = len(roles)
        while self.least and roles[self.least - 1] == UNNAMED:
            self.least -= 1

    def take(self):
        """Returns the matrix, and the lines before each row in its split."""
        values = self.values.take(np.float64).reshape(self.rows, self.width)
        return values, self.lines.take(np.int64)

    cdef Text row(self, Text start, Text end) except? NULL:
        cdef Text p = self.split(start, end, self.wide)
        if p != NULL and self.delimiter == c' ' and self.count() > self.least:  # as with New York
            p = self.split(start, end, True)
            if p != NULL and self.count() != self.least:
                p = self.split(start, end, self.wide)
        if p == NULL:
            return NULL
        if self.filled:
            self.store(<Cell*>self.cells.data, self.count())
        self.line += self.inner_lines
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
            if role >= 0:
                if not self.number(cells[i], &values[role]):
                    self.odd.add(role)
            elif role <= TEXT:
                (<TextCells>self.texts[TEXT - role]).add(cells[i])
            elif role == UNNAMED and cells[i].start < cells[i].stop:
                raise ValueError(f"field {i + 1} holds a value, but its column has no name")
        if self.label >= 0:
            self.labels.add(cells[self.label])
        self.rows += 1
        return self.lines.add_int64(self.line)

    cdef inline bint number(self, Cell cell, double* out) except -1:
        """Converts a plain number, or a missing value to NaN."""
        # A digit never counts as the mark, which keeps the scan from passing a comma as delimiter.
        cdef unsigned char mark = c'0' if cell.stop[0] == self.mark else self.mark
        if cell.start < cell.stop and scan_number(cell.start, out, mark) == cell.stop:
            return True
        out[0] = NAN
        return self.missing.find(cell.start, cell.stop - cell.start, False) >= 0

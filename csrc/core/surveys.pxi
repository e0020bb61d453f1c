# A rank's part in surveys (control/survey.h): the waits that Python makes, and the lines that its threads are at.

from cpython.object cimport PyObject

from pycollective._core import frames as _frames

cdef extern from "control/survey.h" nogil:
    enum: PC_ASK, PC_FOR_SURVEY
    ctypedef struct pc_hello:
        int purpose
    ctypedef struct pc_proof:
        pc_hello hello
    ctypedef struct pc_challenge:
        pass
    ctypedef struct pc_frame:
        unsigned type
    bint pc_survey_open(pc_endpoint *endpoint, const char *roster, size_t size)
    void pc_survey_set_locator(void (*locate)() noexcept nogil)
    void pc_survey_send_lines(const char *text, size_t size)

cdef extern from "frameobject.h":
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetLasti(frame) ((frame)->f_lasti)
    #endif
    """
    ctypedef struct PyFrameObject
    PyFrameObject *PyEval_GetFrame()
    PyFrameObject *PyFrame_GetBack(PyFrameObject *frame)
    void *PyFrame_GetCode(PyFrameObject *frame)
    int PyFrame_GetLasti(PyFrameObject *frame)
    int PyFrame_GetLineNumber(PyFrameObject *frame)
    int PyGC_Disable()
    int PyGC_Enable()
    void Py_DecRef(PyObject *)


# The user's line. Finding a line's number takes time in proportion to it, so lines are cached by instruction.

@cython.final
cdef class Instruction:
    cdef object code, line
    cdef int offset, distance


cdef list instructions = [None] * 1024
cdef int FARTHEST = _frames.Distance.PLUMBING
cdef dict origins = _frames.origins


cdef inline Instruction instruction_of(PyFrameObject *frame):
    cdef object code = <object>PyFrame_GetCode(frame)
    Py_DECREF(code)
    cdef int offset = PyFrame_GetLasti(frame)
    cdef size_t slot = ((<size_t><void *>code >> 4) * 31 + offset) % 1024
    cdef Instruction known = <Instruction>instructions[slot]
    if known is None or known.code is not code or known.offset != offset:
        known = Instruction.__new__(Instruction)
        known.code, known.offset = code, offset
        known.line = _frames.line_at(code.co_filename, PyFrame_GetLineNumber(frame))
        known.distance = known.line.distance
        instructions[slot] = known
    return known


cdef object nearest_line(PyFrameObject *frame, thread):
    """The innermost line of a stack that is nearest to the user, or None. `thread` is None for this one."""
    cdef int distance = FARTHEST
    cdef Instruction instruction
    line = held = None
    while frame:
        instruction = instruction_of(frame)
        if instruction.distance == 0:
            return instruction.line
        if instruction.distance < distance:
            distance, line = instruction.distance, instruction.line
        frame = PyFrame_GetBack(frame)
        held = <object>frame if frame else None
        Py_DecRef(<PyObject *>frame)
    return origins.get(threading.get_ident() if thread is None else thread) or line


cpdef object users_line():
    return nearest_line(PyEval_GetFrame(), None)


def thread_lines():
    """For each thread, its id, the file of its innermost frame, and the user's line."""
    current_frames = importlib.import_module("sys")._current_frames
    cdef bint collects = PyGC_Disable()  # before Python 3.11.9, a collection in there can deadlock
    try:
        stacks = current_frames()
    finally:
        if collects:
            PyGC_Enable()
    return [(thread, frame.f_code.co_filename, nearest_line(<PyFrameObject *><void *>frame, thread))
            for thread, frame in stacks.items()]


cdef object locator = None


cdef void locate() noexcept with gil:
    cdef bytes text = b""
    try:
        text = locator()
    finally:
        pc_survey_send_lines(text, len(text))


def set_locator(function):
    """Sets the function that gives a survey its second answer. It must be None before Python ends."""
    global locator
    if function is not None:
        locator = function
        pc_survey_set_locator(<void (*)() noexcept nogil>locate)
    else:
        with nogil:
            pc_survey_set_locator(NULL)


def answer_surveys(Endpoint endpoint not None, bytes roster not None):
    if not pc_survey_open(endpoint.endpoint, roster, len(roster)):
        raise MemoryError


def survey_protocol():
    """For a client: the bytes to skip, what to send to be let in, and what to send as a question."""
    cdef pc_proof proof
    cdef pc_frame frame
    memset(&proof, 0, sizeof(proof))
    memset(&frame, 0, sizeof(frame))
    proof.hello.purpose, frame.type = PC_FOR_SURVEY, PC_ASK
    return sizeof(pc_challenge), (<char *>&proof)[:sizeof(proof)], (<char *>&frame)[:sizeof(frame)]


def parse_signature(bytes data not None):
    cdef pc_signature signature
    memset(&signature, 0, sizeof(signature))
    memcpy(&signature, <const char *>data, min(<size_t>len(data), sizeof(signature)))
    return read_signature(&signature)


@cython.final
cdef class Wait:
    """Surrounds a polling loop, so that surveys show it, and it is reported if it lasts."""

    cdef Engine engine
    cdef pc_waiter waiter
    cdef bytes name

    def __cinit__(self, Engine engine not None, str name not None):
        self.engine, self.name = engine, name.encode()
        self.waiter.monitor, self.waiter.since, self.waiter.name = engine.monitor, pc_now(), self.name
        self.waiter.report, self.waiter.context = report_wait, <void *>engine
        self.waiter.report_after = engine.waiter.report_after

    cpdef int on(self, int peer) except -1:
        """Call it at each poll, with the rank that is awaited, or -1 if any will do."""
        if not self.engine.monitor:
            return 0
        self.engine.users += 1  # a report lets other threads run, and one may close the communicator
        cdef bint interrupted = pc_wait_announce(&self.waiter, peer)
        self.engine.users -= 1
        if interrupted:
            raise interruptions.pop(threading.get_ident())
        return 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.engine.monitor:
            pc_wait_withdraw(&self.waiter)

# A call is made of phases: collectives over raw memory whose sizes all ranks know. A pc_task describes
# one. This picks how each runs: a shared-memory collective, a schedule, or MPI's own collective.

cdef extern from *:
    int __builtin_clzll(unsigned long long)
    ctypedef struct PyThreadState
    PyThreadState *PyEval_SaveThread() nogil
    void PyEval_RestoreThread(PyThreadState *state)

cdef enum:
    SHORT_BYTES = 4096  # of a phase that keeps the GIL unless it has to wait


@cython.final
cdef class Plan:
    """A schedule in the form that executor.h describes."""

    cdef pc_plan plan
    cdef const int[::1] code
    cdef const char *algorithm

    def __cinit__(self, code, int blocks, int most_steps, int most_spans, size_t slice, str algorithm not None,
                  int owners, int team_root, bint in_step):
        self.algorithm = algorithm_name(algorithm)
        self.code = np.array([*code, 0], np.intc)
        self.plan = pc_plan(&self.code[0], len(code), blocks, most_steps, most_spans, slice, owners, team_root,
                            in_step)


cdef inline int block_count(Engine e, int collective) noexcept:
    return 2 * e.size if collective == PC_ALLTOALL else e.size if pc_has_block_per_rank(collective) else 1


cdef inline size_t task_size(Engine e, const pc_task *task) noexcept:
    cdef size_t size = 0
    for i in range(block_count(e, task.collective)):
        size += task.blocks[i].size
    return size


cdef Plan plan_for(Engine e, const pc_task *task, int algorithm):
    cdef uint64_t magnitude = 64 - __builtin_clzll(task_size(e, task) | 1)
    key = <uint64_t>task.root << 16 | magnitude << 8 | algorithm << 4 | task.collective
    plan = e.plans.get(key)
    if plan is None:
        if len(e.plans) >= 1024:
            e.plans.clear()
        plan = e.plans[key] = e.callbacks.plan(task.collective, algorithm, task.root, 1 << <object>magnitude >> 1)
    return plan


cdef int raise_task_failure(Engine e, memory) except -1:
    if e.mpi is not None and e.mpi.handle.has_abandoned or e.slots and pc_slots_has_aborted(e.slots):
        abandoned.append(memory)
    return e.raise_fault()


cdef void release_gil(pc_waiter *waiter) noexcept nogil:
    waiter.thread_state = PyEval_SaveThread()


cdef inline int run_short(Engine e, const pc_task *task) noexcept:
    e.waiter.release_gil = release_gil
    cdef int status = pc_shm_collective(e.slots, &e.waiter, task)
    if not e.waiter.release_gil:
        PyEval_RestoreThread(<PyThreadState *>e.waiter.thread_state)
    e.waiter.release_gil = NULL
    return status


cdef int run_task(Engine e, const pc_task *task, int algorithm, memory) except -1:
    """Runs one phase, in shared memory or by a schedule. `memory` is whatever owns the blocks."""
    cdef int status
    cdef Plan plan
    if e.size == 1:
        if task.blocks.size and task.blocks.out != task.blocks.source:
            memcpy(task.blocks.out, task.blocks.source, task.blocks.size)
        return 0
    if e.slots and algorithm <= PC_NATIVE and not e.executor.exchange_compressed:
        if e.own_gil and task_size(e, task) <= SHORT_BYTES:
            status = run_short(e, task)
        else:
            with nogil:
                status = pc_shm_collective(e.slots, &e.waiter, task)
    else:
        plan = plan_for(e, task, algorithm)
        e.algorithm = plan.algorithm
        with nogil:
            status = pc_execute(&e.executor, &e.waiter, &plan.plan, task)
    return raise_task_failure(e, memory) if status else 0


cdef inline int run_short_phase(Engine e, int collective, const pc_field *fields=NULL) except -1:
    """Runs a short phase, on the default schedule whatever the call asked for."""
    cdef pc_task task = new_task(collective, e.call.root, e.blocks, fields)
    return run_task(e, &task, PC_DEFAULT_ALGORITHM, None)


cdef int exchange_compressed(void *engine, pc_message *messages, int count) noexcept with gil:
    cdef Engine e = <Engine>engine
    cdef pc_message *m
    try:
        parts = []
        for i in range(count):
            m = messages + i
            parts.append((m.peer, <bint>m.sending,
                          [bytes_at(m.spans[k].iov_base, m.spans[k].iov_len) for k in range(1, m.span_count)]))
        e.callbacks.exchange_compressed(e, parts, e.element_size)
    except BaseException as error:
        interruptions[threading.get_ident()] = error
        return -1
    return 0


cdef inline int run_compressible(Engine e, const pc_task *task, int algorithm, int code, memory) except -1:
    if e.call.compress != PC_LZ4:
        return run_task(e, task, algorithm, memory)
    e.element_size = 0 if code < 0 or code == PC_UINT8 else 1 << SHIFTS[code]
    e.executor.exchange_compressed, e.executor.context = exchange_compressed, <void *>e
    try:
        return run_task(e, task, algorithm, memory)
    finally:
        e.executor.exchange_compressed = NULL


cdef inline bint payload_uses_slots(Engine e) noexcept:
    return e.size > 1 and e.slots != NULL and e.call.algorithm <= PC_NATIVE and e.call.compress != PC_LZ4


cdef inline int run_as_asked(Engine e, const pc_task *task, int code, memory) except -1:
    if (e.call.algorithm == PC_NATIVE and e.mpi is not None and e.call.compress != PC_LZ4
            and run_native(e, task, code, memory)):
        return 0
    return run_compressible(e, task, e.call.algorithm, code, memory)


cdef int scan_and_shift(Engine e, pc_task *task, int code, memory) except -1:
    """An exclusive scan by a schedule: each rank hands its inclusive result to the next."""
    cdef char *target = task.blocks.out
    inclusive = new_bytes(task.blocks.size)
    task.blocks.out = data_of(inclusive)
    run_as_asked(e, task, code, (memory, inclusive))
    parts = [(e.rank + 1, True, inclusive)] if e.rank + 1 < e.size else []
    if e.rank:
        parts.append((e.rank - 1, False, bytes_at(target, task.blocks.size)))
    try:
        return transfer_compressible(e, parts)
    except BaseException:
        if e.mpi is not None and e.mpi.handle.has_abandoned:
            abandoned.append(memory)
        raise


cdef inline int run_payload(Engine e, const pc_field *fields, int code, memory) except -1:
    """Runs the phase that carries the call's data, which has the dtype `code`, or -1 for several."""
    cdef pc_task task = new_task(e.call.collective, e.call.root, e.blocks, fields)
    if e.call.exclusive and not payload_uses_slots(e):
        return scan_and_shift(e, &task, code, memory)
    task.exclusive = e.call.exclusive
    return run_as_asked(e, &task, code, memory)


cdef inline void set_block(pc_block *block, const void *source, void *out, size_t size) noexcept:
    block[0] = pc_block(<const char *>source, <char *>out, size, 0)


cdef int synchronize(Engine e) except -1:
    """Returns once every rank has come here with the same signature."""
    cdef char nothing = 0
    cdef pc_block block = pc_block(&nothing, &nothing, 0, 0)
    cdef pc_task task = new_task(PC_ALLREDUCE, 0, &block, NULL)
    return run_task(e, &task, PC_DEFAULT_ALGORITHM, None)


cdef bint run_native(Engine e, const pc_task *task, int code, memory) except -1:
    """Runs MPI's own collective; or returns False if it has none that gives NumPy's result."""
    cdef pc_block *block
    cdef int awaited = (e.rank + 1) % e.size, status = 0
    blocks = []
    for i in range(block_count(e, task.collective)):
        block = &task.blocks[i]
        blocks.append((bytes_at(block.source, block.size) if block.source else None,
                       bytes_at(block.out, block.size) if block.out else None, block.size))
    requests = e.callbacks.start_native(task.collective, e.call.op, code, task.root, blocks)
    if requests is None:
        return False
    synchronize(e)
    e.algorithm = "native"
    for request in requests:
        while not status and not request.Test():
            with nogil:
                status = not pc_spin(&e.waiter) and pc_sleep(&e.waiter, &awaited, 1, NULL, 0)
        if status:
            e.mpi.handle.has_abandoned = True
            raise_task_failure(e, (memory, requests))
        pc_wait_end(&e.waiter)
    for source, out, size in blocks:
        pc_count_bytes(&e.waiter.bytes_sent, 0 if source is None else size)
        pc_count_bytes(&e.waiter.bytes_received, 0 if out is None else size)
    return True


cdef inline void prepare_message(pc_message *m, iovec *spans, int peer, int channel, bint sending,
                                 uint64_t history_hash, const void *data, size_t size) noexcept:
    """Prepares a message of one block. It needs two spans."""
    spans[1].iov_base, spans[1].iov_len = <void *>data, size
    pc_message_start(m, peer, channel, sending, history_hash, spans, 2)


cdef struct Batch:
    pc_message *messages  # those that have been added, and not yet awaited
    int count
    iovec *spans  # for the next to be added


cdef int start_batch(Engine e, Batch *batch, size_t room) except -1:
    batch.messages = <pc_message *>reserve(&e.messages, room * (sizeof(pc_message) + 2 * sizeof(iovec)))
    batch.count, batch.spans = 0, <iovec *>(batch.messages + room)
    return 0


cdef int add_to_batch(Engine e, Batch *batch, int peer, bint sending, const void *data, size_t size) except -1:
    assert 0 <= peer < e.size and peer != e.rank
    prepare_message(batch.messages + batch.count, batch.spans, peer, PC_COLLECTIVE_CHANNEL, sending,
                    e.waiter.history_hash, data, size)
    batch.count += 1
    batch.spans += 2
    return 0


cdef int await_batch(Engine e, Batch *batch, int awaited, memory) except -1:
    """Moves all of its messages until the first `awaited` are done, and takes those out."""
    cdef int status
    with nogil:
        status = pc_exchange(e.executor.transports, &e.waiter, batch.messages, batch.count, awaited)
    batch.messages += awaited
    batch.count = 0 if status else batch.count - awaited
    return raise_task_failure(e, memory) if status else 0


cdef int transfer(Engine e, list parts) except -1:
    """Sends or receives one message for each (peer, sending, contiguous array), all at once."""
    cdef Batch batch
    start_batch(e, &batch, len(parts))
    for peer, sending, data in parts:
        assert type(data) is ndarray
        add_to_batch(e, &batch, peer, sending, data_of(data), size_of(data))
    return await_batch(e, &batch, batch.count, parts)


cdef int transfer_compressible(Engine e, list parts) except -1:
    """As `transfer`, with the call's compression."""
    if e.call.compress != PC_LZ4:
        return transfer(e, parts)
    e.callbacks.exchange_compressed(
        e, [(peer, sending, [data.reshape(-1).view(np.uint8)]) for peer, sending, data in parts], 0)
    return 0

# Calls over raw memory, for pycollective.mpi, whose buffers are addresses and counts.

def run_blocks(Engine e not None, int name, int op, int code, size_t address, memory):
    """Makes a call of one phase: the pc_task at an address, whose data `memory` owns.

    `name` is the collective in its signature. A reduction gives its `op` and dtype `code`; other callers must make
    sure that all ranks pass the same sizes. As in MPI, a rank that needs nothing from the others does not wait to
    compare signatures.
    """
    cdef pc_task task = (<pc_task *>address)[0]
    cdef Call call = Call(name, op, task.root, PC_DEFAULT_ALGORITHM, PC_UNCOMPRESSED, task.exclusive)
    cdef pc_signature signature
    cdef pc_field field
    cdef pc_event event
    cdef size_t size
    cdef cnp.npy_intp length
    sign_call(&signature, &call)
    if op:
        if task.collective == PC_REDUCE_SCATTER:
            sign_counts(&signature, task.blocks, e.size, code)
        size = task_size(e, &task)
        length = size >> SHIFTS[code]
        sign_array(&signature, code, &length, 1)
        field = field_for(code, op, size)
        task.fields = &field
    e.unconfirmed = False
    if e.trace is not None:
        start_span(e, &event, <bytes>COLLECTIVE_NAMES[name])
    e.start(&call, &signature)
    try:
        run_task(e, &task, PC_DEFAULT_ALGORITHM, memory)
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    if e.trace is not None:
        end_span(e, &event, task_size(e, &task), None)


def stay_awake(Engine e not None):
    """From now on this engine waits as MPI does: it never sleeps, and calls IDLE_HOOKS as soon as
    it has stopped spinning."""
    e.waiter.never_sleeps = True

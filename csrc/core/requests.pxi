# A submitted reduction of a plain array, prepared in full so that the worker needs no Python.

@cython.final
cdef class Request:
    cdef pc_request request
    cdef pc_field field
    cdef pc_block *blocks
    cdef Engine engine
    cdef Plan plan, barrier_plan
    cdef object x, out

    def __dealloc__(self):
        free(self.blocks)

    def finish(self):
        """Waits for the worker, and returns the call's result. Call it once."""
        cdef Engine e = self.engine
        cdef int outcome = PC_PENDING
        cdef double patience
        while outcome == PC_PENDING:
            patience = 0.002 if idle_hooks else 1
            with nogil:
                outcome = pc_worker_await(e.worker, &self.request, patience)
            if outcome == PC_PENDING and idle():
                e.fail(interruptions.pop(threading.get_ident()))
        try:
            if e.trace is not None and self.request.call:
                record_request(e, &self.request, self.plan, self.x)
            if outcome == PC_ABANDONED:
                e.raise_fault()
            return self.out
        finally:
            e.requests -= 1
            e.users -= 1


cdef Request start_request(Engine e, const Call *call, x, out):
    """Hands a reduction to the worker thread; or returns None if it needs Python, or cannot start now."""
    cdef Request request = Request.__new__(Request)
    cdef pc_request *c = &request.request
    cdef pc_block nothing = pc_block(NULL, NULL, 0, 0)
    cdef pc_task barrier = new_task(PC_ALLREDUCE, 0, &nothing, NULL)
    cdef int code = input_code(x), count = block_count(e, call.collective)
    if call.collective == PC_REDUCE and call.root != e.rank:
        out = None
    if (e.busy or e.closed or e.size == 1 or e.mpi is not None or code < 0 or call.compress != PC_UNCOMPRESSED
            or not try_sign_value(e, &c.signature, call, x, out)):
        return None
    request.blocks = <pc_block *>calloc(count, sizeof(pc_block))
    if not request.blocks:
        raise MemoryError
    c.result = request.blocks + (e.rank if count > 1 else 0)
    if count > 1:
        out = lay_out_scattering(e, request.blocks, x, None, out)
    else:
        if out is None and (call.collective != PC_REDUCE or call.root == e.rank):
            out = new_array(code, shape_of(x), ndim_of(x))
        set_block(request.blocks, data_of(x), NULL if out is None else data_of(out), size_of(x))
    if out is not None and clashes(c.result, x):
        return None

    request.engine, request.x, request.out = e, x, out
    request.field = field_for(code, call.op, size_of(x))
    c.task = new_task(call.collective, call.root, request.blocks, &request.field)
    if call.op == PC_MEAN and out is not None:
        c.divide = KERNELS[code][<int>PC_MEAN]
        c.divisor = e.rank + 1 if call.collective == PC_SCAN else e.size
    if not e.slots or call.algorithm > PC_NATIVE:
        request.plan = plan_for(e, &c.task, call.algorithm)
        c.plan = &request.plan.plan
    if not e.slots:
        request.barrier_plan = plan_for(e, &barrier, PC_DEFAULT_ALGORITHM)
        c.barrier_plan = &request.barrier_plan.plan
    if e.closed or e.busy:  # other threads ran while Python made a plan
        return None
    if not e.worker:
        e.worker = pc_worker_open(&e.waiter, &e.executor, e.slots)
        if not e.worker:
            raise_errno(errno)
    c.synchronizes = e.needs_barrier(call)
    e.calls += 1
    e.requests += 1
    e.users += 1
    pc_worker_hand(e.worker, c)
    return request

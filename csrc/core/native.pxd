# Cython's declarations of the C layers. The headers hold the documentation.

from libc.stdint cimport int32_t, uint8_t, uint16_t, uint64_t, uintptr_t
from posix.uio cimport iovec

from codes cimport PC_ALLTOALL

cdef extern from "<stdbool.h>":
    ctypedef bint flag "bool"

cdef extern from "base/platform.h" nogil:
    int pc_memory_file()
    double pc_now()
    int pc_simd_level()
    size_t pc_round_up(size_t n, size_t unit)

cdef extern from "base/connection.h" nogil:
    ctypedef struct pc_connection:
        int fd
        void *tls

cdef extern from "control/endpoint.h" nogil:
    enum: PC_DIGEST_BYTES
    enum pc_route:
        PC_CONTROL_ROUTE, PC_DATA_ROUTE
    enum: PC_FOR_JOIN, PC_FOR_SEGMENT, PC_FOR_TRACE
    ctypedef struct pc_endpoint
    ctypedef struct pc_handlers:
        pass
    ctypedef struct pc_address:
        unsigned size
    void pc_hmac(const uint8_t *key, const void *data, size_t size, uint8_t *digest)
    pc_endpoint *pc_endpoint_open(const uint8_t *key, int rank, int size, double silence_timeout, flag encrypts,
                                  const pc_handlers *handlers)
    void pc_endpoint_close(pc_endpoint *endpoint)
    void pc_endpoint_start(pc_endpoint *endpoint, uint64_t job, double heartbeat_seconds)
    void pc_endpoint_locate(pc_endpoint *endpoint, int rank, pc_route route, const pc_address *address)
    int pc_endpoint_listen(pc_endpoint *endpoint, int fd)
    void pc_endpoint_unlisten(pc_endpoint *endpoint, int fd)
    int pc_endpoint_dial(pc_endpoint *endpoint, int rank, pc_route route, int purpose, uint64_t scope)
    int pc_endpoint_take(pc_endpoint *endpoint, int *rank, int purpose, uint64_t scope, flag dialed,
                         pc_connection *connection)
    int pc_endpoint_refusal(pc_endpoint *endpoint, int rank)

cdef extern from "control/monitor.h" nogil:
    ctypedef struct pc_signature:
        uint64_t history_hash
        uint16_t size
        flag cut
        uint8_t refused
        uint8_t bytes[244]
    void pc_signature_start(pc_signature *s)
    void pc_sign(pc_signature *s, uint64_t value)

    ctypedef struct pc_fault:
        int32_t kind, cause, reporter, rank_count
        int32_t *ranks
        uint64_t call
        pc_signature calls[2]
        char *text
    ctypedef struct pc_member:
        uint64_t entered, completed
        flag uncounted
    ctypedef struct pc_monitor:
        uint64_t id
        flag leaving
        pc_fault fault
        pc_member *members
    const pc_handlers pc_monitor_handlers
    pc_monitor *pc_monitor_open(pc_endpoint *endpoint, uint64_t id, const int *job_ranks, int size, int rank)
    flag pc_monitor_greet(pc_monitor *monitor, bint impatient)
    void pc_monitor_close(pc_monitor *monitor)
    flag pc_monitor_failed(pc_monitor *monitor)
    uint64_t pc_monitor_entered(pc_monitor *monitor)
    void pc_monitor_complete(pc_monitor *monitor)
    void pc_monitor_fail(pc_monitor *monitor, int kind, int rank, uint64_t call, const char *text)
    void pc_monitor_raise(pc_monitor *monitor, int cause, uint64_t call, const char *text)
    void pc_monitor_time_out(pc_monitor *monitor, uint64_t call, int awaited, const char *text)
    void pc_monitor_stop(pc_monitor *monitor)
    pc_signature *pc_monitor_record(pc_monitor *monitor, uint64_t call)
    int pc_monitor_leave(pc_monitor *monitor)

cdef extern from "control/membership.h" nogil:
    ctypedef struct pc_vote:
        int rank
        size_t size
        char *data
    int pc_member_health(pc_monitor *monitor, int rank)
    void pc_member_cut_off(pc_monitor *monitor, int rank)
    void pc_vote_send(pc_monitor *monitor, int rank, const void *data, size_t size)
    pc_vote *pc_vote_receive(pc_monitor *monitor)

cdef extern from "base/watchdog.h" nogil:
    void pc_abort_mpi_job(int status)
    int pc_watchdog_start(double seconds, const char *text, int status)

cdef extern from "control/wait.h" nogil:
    ctypedef struct pc_waiter:
        pc_monitor *monitor
        uint64_t call, history_hash
        unsigned spins
        double timeout
        int (*idle)() noexcept nogil
        flag idles_often, never_sleeps, in_background, between_hosts
        double report_after
        int (*report)(void *context, uint64_t call, int peer) noexcept nogil
        void *context
        void (*release_gil)(pc_waiter *w) noexcept nogil
        void *thread_state
        const char *name
        flag sending, any_peer, has_tag
        uint64_t tag
        double call_waited, waited, since
        uint64_t bytes_sent, bytes_received
    void pc_count_bytes(uint64_t *total, size_t size)
    void pc_wait_for_call(pc_waiter *w, pc_signature *signature)
    flag pc_spin(pc_waiter *w)
    int pc_sleep(pc_waiter *w, const int *peers, int peer_count, void *fds, int fd_count)
    int pc_wait_announce(pc_waiter *w, int peer)
    void pc_wait_withdraw(pc_waiter *w)
    void pc_wait_end(pc_waiter *w)

cdef extern from "kernels/task.h" nogil:
    enum: PC_UNIT
    ctypedef void (*pc_kernel)(void *out, const void *left, const void *right, size_t count) noexcept nogil
    ctypedef struct pc_field:
        size_t end
        pc_kernel kernel
        unsigned shift
    ctypedef struct pc_block:
        const char *source "in"  # which is a keyword here
        char *out
        size_t size, offset
    flag pc_has_block_per_rank(int collective)
    enum: PC_MOST_AXES, PC_INLINE_SHARE_BYTES
    ctypedef struct pc_share_header:
        size_t length, longest
        char *data
    ctypedef struct pc_strides:
        int axes
        size_t run
        size_t *counts
        Py_ssize_t *steps
    ctypedef struct pc_task:
        int collective, root
        pc_block *blocks
        const pc_field *fields
        flag exclusive
        size_t longest
        const pc_strides *strides

cdef inline pc_task new_task(int collective, int root, pc_block *blocks, const pc_field *fields) noexcept:
    return pc_task(collective, root, blocks, fields, False, 0, NULL)

cdef inline pc_task alltoall_task(pc_block *blocks, int rank, int size, size_t longest) noexcept:
    """Takes a block for each rank and then one from each, and merges the two that are this rank's own."""
    blocks[rank].out, blocks[size + rank].size = blocks[size + rank].out, 0
    return pc_task(PC_ALLTOALL, 0, blocks, NULL, False, longest, NULL)

cdef inline pc_task share_headers_task(pc_block *blocks, pc_share_header *headers, int rank, int size) noexcept:
    """Lays out the alltoall of `headers`, in which those that come follow those that go."""
    for peer in range(size):
        blocks[peer] = pc_block(<char *>(headers + peer), NULL, sizeof(pc_share_header), 0)
        blocks[size + peer] = pc_block(NULL, <char *>(headers + size + peer), sizeof(pc_share_header), 0)
    return alltoall_task(blocks, rank, size, sizeof(pc_share_header))

cdef extern from "transports/transport.h" nogil:
    enum: PC_COLLECTIVE_CHANNEL, PC_P2P_CHANNEL
    ctypedef struct pc_message_header:
        uint64_t history_hash, size
    ctypedef struct pc_message:
        int peer, channel
        flag sending
        pc_message_header header
        iovec *spans
        int span_count
        size_t moved, total
        int error
        void *state
    ctypedef struct pc_transport:
        void (*move)(pc_transport *transport, pc_message *m) noexcept nogil
        void (*close)(pc_transport *transport) noexcept nogil
        void (*abandon)(pc_transport *transport, pc_message *m) noexcept nogil
    void pc_message_start(pc_message *m, int peer, int channel, flag sending, uint64_t history_hash,
                          iovec *spans, int span_count)
    flag pc_message_is_mismatched(const pc_message *m)

cdef extern from "engine/executor.h" nogil:
    ctypedef struct pc_slots
    ctypedef struct pc_plan:
        const int *code
        int length, blocks, most_steps, most_spans
        size_t slice
        int owners, team_root
        flag in_step
    ctypedef struct pc_arena:
        char *data
    void *pc_arena_reserve(pc_arena *arena, size_t size)
    ctypedef struct pc_executor:
        pc_transport **transports
        pc_slots *team
        pc_arena tables, scratch, staging
        int (*exchange_compressed)(void *context, pc_message *messages, int count) noexcept nogil
        void *context
    int pc_exchange(pc_transport **transports, pc_waiter *w, pc_message *messages, int count, int awaited)
    int pc_abandon(pc_transport **transports, pc_message *messages, int count)
    int pc_execute(pc_executor *executor, pc_waiter *w, const pc_plan *plan, const pc_task *task)

cdef extern from "messages/matcher.h" nogil:
    enum: PC_DESCRIPTION_BYTES, PC_ANY_SOURCE
    enum: PC_IN_FLIGHT, PC_DELIVERED, PC_CANCELLED, PC_PEER_LEFT, PC_ABORTED
    ctypedef struct pc_transfer:
        char description[PC_DESCRIPTION_BYTES]
        char *data
        size_t size
        uint64_t tag
        int peer
        flag sending, any_tag, peeks, outlasts_peers, waits
        int state
        char *buffer
    ctypedef struct pc_matcher
    pc_matcher *pc_matcher_open(pc_monitor *monitor, pc_transport **transports,
                                flag (*fits)(const void *message, const void *receive) noexcept nogil)
    void pc_matcher_close(pc_matcher *matcher)
    flag pc_matcher_post(pc_matcher *matcher, pc_transfer *t, void *owner)
    void *pc_matcher_collect(pc_matcher *matcher)
    void pc_matcher_send(pc_matcher *matcher, const pc_waiter *w, pc_transfer *t)
    flag pc_matcher_cancel(pc_matcher *matcher, pc_transfer *t)
    void pc_matcher_put_back(pc_matcher *matcher, pc_transfer *t)
    int pc_matcher_wait(pc_matcher *matcher, pc_waiter *w, pc_transfer *t, flag or_any_kept, double seconds)
    int pc_matcher_flush(pc_matcher *matcher)
    void pc_matcher_abort(pc_matcher *matcher)

cdef extern from "transports/tcp.h" nogil:
    pc_transport *pc_tcp_open(pc_monitor *monitor, flag loopback, flag near)

cdef extern from "transports/fifos.h" nogil:
    size_t pc_fifos_size(int local_size)
    pc_transport *pc_fifos_open(char *memory, int local_rank, int local_size, const int *local_ranks, int size)

cdef extern from "shm/collectives.h" nogil:
    size_t PC_MOST_SLOT_RANKS
    size_t pc_slots_size(int size)
    void pc_slots_close(pc_slots *slots)
    flag pc_slots_has_aborted(pc_slots *slots)
    pc_slots *pc_slots_open(char *memory, int rank, int size, const int *members)
    int pc_shm_collective(pc_slots *slots, pc_waiter *w, const pc_task *task)

cdef extern from "shm/windows.h" nogil:
    size_t PC_WINDOW_BYTES
    ctypedef struct pc_window:
        uint64_t id
        char *memory
        size_t size
    void pc_window_add(pc_window *window)
    void pc_window_remove(pc_window *window)

cdef extern from "engine/worker.h" nogil:
    enum: PC_PENDING, PC_ABANDONED
    ctypedef struct pc_request:
        pc_signature signature
        flag synchronizes
        const pc_plan *barrier_plan
        const pc_plan *plan
        pc_task task
        pc_kernel divide
        double divisor
        const pc_block *result
        uint64_t call
        double started, ended, waited
    ctypedef struct pc_worker
    pc_worker *pc_worker_open(pc_waiter *waiter, pc_executor *executor, pc_slots *slots)
    void pc_worker_close(pc_worker *worker)
    void pc_worker_hand(pc_worker *worker, pc_request *request)
    int pc_worker_await(pc_worker *worker, pc_request *request, double seconds)

cdef extern from "transports/mpi.h" nogil:
    ctypedef struct pc_mpi:
        pc_transport transport
        flag has_abandoned
    void pc_mpi_open(pc_mpi *mpi, const uintptr_t *functions, uintptr_t comm, uintptr_t byte, uint64_t identity,
                     int threads)

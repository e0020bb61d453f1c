#include "control/monitor.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/platform.h"
#include "control/lock.h"
#include "control/peers.h"

/* The payloads of PC_STATUS, PC_HISTORY and PC_FAULT. Each starts with the sender's rank. */
typedef struct {
    int32_t rank;
    uint8_t wants_reply, leaving, saw_you_leave, unused;
    uint64_t entered, completed, history_hash, messages;
} status;

typedef struct {
    int32_t rank, unused;
    uint64_t first, last;
    pc_signature calls[PC_HISTORY_LENGTH];
} history;

typedef struct {
    int32_t rank, unused;
    pc_fault fault;
} fault_report;

static pc_peer *peer_of(pc_monitor *monitor, int rank) {
    return &monitor->endpoint->peers[monitor->members[rank].job_rank];
}

static bool is_gone(pc_monitor *monitor, int rank) {
    return monitor->members[rank].closed || peer_of(monitor, rank)->gone;
}

static void send_to(pc_monitor *monitor, int rank, enum pc_frame_type type, const void *payload, size_t size) {
    pc_peer_send(monitor->endpoint, monitor->members[rank].job_rank, type, monitor->id, payload, size);
}

/* The copy may race with pc_monitor_enter. It is a function so that tests/sanitize.supp can name it. */
static void copy_history_entry(pc_monitor *monitor, uint64_t call, pc_signature *signature) {
    memcpy(signature, pc_monitor_record(monitor, call), sizeof *signature);
}

/* Returns false if the call is not in the history. The calling thread takes no lock to write that, so
 * this reads as a seqlock does: the copy is good if the writer, who fills the entry after `entered`,
 * has not wrapped around to it. */
static bool read_history(pc_monitor *monitor, uint64_t call, pc_signature *signature) {
    if (call > pc_monitor_entered(monitor)) return false;
    copy_history_entry(monitor, call, signature);
    atomic_thread_fence(memory_order_acquire);
    if (pc_monitor_entered(monitor) - call < PC_HISTORY_LENGTH - 2) return true;
    memset(signature, 0, sizeof *signature);
    return false;
}

static void send_status(pc_monitor *monitor, int rank, bool wants_reply) {
    pc_signature last;
    status s = {.rank = monitor->rank,
                .wants_reply = wants_reply,
                .leaving = monitor->leaving,
                .saw_you_leave = monitor->members[rank].left,
                .completed = atomic_load(&monitor->completed),
                .messages = monitor->leaving ? monitor->members[rank].p2p_sent : 0};
    while (!read_history(monitor, s.entered = pc_monitor_entered(monitor), &last)) {}
    s.history_hash = last.history_hash;
    send_to(monitor, rank, PC_STATUS, &s, sizeof s);
}

static void send_fault(pc_monitor *monitor, int rank) {
    fault_report r = {.rank = monitor->rank, .fault = monitor->fault};
    if (r.fault.kind != PC_STOPPED) send_to(monitor, rank, PC_FAULT, &r, sizeof r);
}

static void send_history(pc_monitor *monitor, int rank) {
    history *recent = calloc(1, sizeof *recent);
    if (!recent) return;
    monitor->members[rank].suspected = true;
    recent->rank = monitor->rank;
    recent->last = pc_monitor_entered(monitor);
    for (recent->first = recent->last + 1; recent->first > 1; recent->first--) {
        pc_signature s;
        if (!read_history(monitor, recent->first - 1, &s)) break;
        recent->calls[(recent->first - 1) % PC_HISTORY_LENGTH] = s;
    }
    send_to(monitor, rank, PC_HISTORY, recent, sizeof *recent);
    free(recent);
}

/* Records the first fault. It is forwarded before this rank can see it and exit, so that the others
 * hear of the cause before they hear of that exit. */
static void set_fault(pc_monitor *monitor, const pc_fault *fault) {
    if (pc_monitor_failed(monitor)) return;
    monitor->fault = *fault;
    if (fault->kind == PC_DIED) monitor->members[fault->ranks[0]].halted = true;
    for (int rank = 0; rank < monitor->size; rank++)
        if (rank != monitor->rank && peer_of(monitor, rank)->sender) send_fault(monitor, rank);
    atomic_store_explicit(&monitor->failed, true, memory_order_release);
}

static pc_fault fault_of(pc_monitor *monitor, enum pc_fault_kind kind, int rank, uint64_t call, const char *text) {
    pc_fault fault = {.kind = kind, .reporter = monitor->rank, .rank_count = 1, .ranks = {rank}, .call = call};
    snprintf(fault.text, sizeof fault.text, "%s", text);
    if (call) read_history(monitor, call, &fault.calls[0]);
    return fault;
}

static void blame(pc_monitor *monitor, enum pc_fault_kind kind, int rank, uint64_t call, const char *text) {
    pc_fault fault = fault_of(monitor, kind, rank, call, text);
    set_fault(monitor, &fault);
}

static void blame_mismatch(pc_monitor *monitor, int rank, uint64_t call, const pc_signature *theirs) {
    pc_fault fault = {.kind = PC_MISMATCH, .reporter = monitor->rank, .rank_count = 2,
                      .ranks = {monitor->rank, rank}, .call = call};
    read_history(monitor, call, &fault.calls[0]);
    if (theirs) fault.calls[1] = *theirs;
    set_fault(monitor, &fault);
}

/* The handlers. */

static void receive_status(pc_monitor *monitor, const status *s) {
    pc_member *member = &monitor->members[s->rank];
    pc_signature ours;
    member->heard = true;
    member->entered = s->entered;
    member->completed = s->completed;
    member->left = s->leaving;
    member->p2p_promised = s->messages;
    member->saw_us_leave = s->saw_you_leave;
    if (pc_monitor_failed(monitor)) {
        if (s->wants_reply) send_fault(monitor, s->rank);
    } else if (read_history(monitor, s->entered, &ours) && ours.history_hash != s->history_hash && !member->suspected) {
        send_history(monitor, s->rank);
    }
    if (s->wants_reply) send_status(monitor, s->rank, false);
}

static void receive_history(pc_monitor *monitor, const history *recent) {
    pc_signature ours;
    if (pc_monitor_failed(monitor)) return send_fault(monitor, recent->rank);
    if (recent->first > recent->last || recent->last - recent->first >= PC_HISTORY_LENGTH) return;
    for (uint64_t call = recent->first; call <= recent->last; call++) {
        const pc_signature *theirs = &recent->calls[call % PC_HISTORY_LENGTH];
        if (read_history(monitor, call, &ours) && ours.history_hash != theirs->history_hash)
            return blame_mismatch(monitor, recent->rank, call, theirs);
    }
    /* One of us has run so far ahead that the two histories share no call. */
    blame_mismatch(monitor, recent->rank, recent->last, &recent->calls[recent->last % PC_HISTORY_LENGTH]);
}

static void receive_fault(pc_monitor *monitor, const fault_report *r) {
    pc_fault fault = r->fault;
    fault.text[sizeof fault.text - 1] = 0;
    if (fault.kind < PC_MISMATCH || fault.kind >= PC_FORKED || fault.rank_count < 1 ||
        fault.rank_count > PC_FAULT_RANKS || (fault.kind == PC_MISMATCH && fault.rank_count != 2))
        return;
    for (int i = 0; i < fault.rank_count; i++)
        if (fault.ranks[i] < 0 || fault.ranks[i] >= monitor->size) return;
    set_fault(monitor, &fault);
}

static int member_of(pc_monitor *monitor, int job_rank) {
    for (int rank = 0; rank < monitor->size; rank++)
        if (monitor->members[rank].job_rank == job_rank) return rank;
    return -1;
}

static void on_frame(pc_endpoint *endpoint, int job_rank, const pc_frame *frame, const void *payload) {
    pc_monitor *monitor = endpoint->monitors;
    while (monitor && monitor->id != frame->monitor) monitor = monitor->next;
    if (!monitor) {
        bool wants_reply = frame->type == PC_STATUS && frame->size == sizeof(status) &&
                           ((const status *)payload)->wants_reply;
        if (wants_reply || frame->type == PC_VOTE)
            pc_peer_send(endpoint, job_rank, PC_NO_MONITOR, frame->monitor, NULL, 0);
        return;
    }
    int rank = member_of(monitor, job_rank);
    if (rank < 0) return;
    if (frame->type == PC_VOTE) {
        if (pc_monitor_failed(monitor)) monitor->members[rank].halted = true;
        if (!pc_votes_push(&monitor->votes, rank, frame, payload)) endpoint->peers[job_rank].error = ENOMEM;
        return;
    }
    if (frame->type == PC_NO_MONITOR) monitor->members[rank].closed = true;
    if (frame->size < sizeof(int32_t) || *(const int32_t *)payload != rank) return;
    if (frame->type == PC_STATUS && frame->size == sizeof(status)) receive_status(monitor, payload);
    if (frame->type == PC_HISTORY && frame->size == sizeof(history)) receive_history(monitor, payload);
    if (frame->type == PC_FAULT && frame->size == sizeof(fault_report)) receive_fault(monitor, payload);
}

/* Sends our status to the neighbours. This finds the mismatches in which no rank waits, such as a
 * broadcast with two roots. */
static void on_heartbeat(pc_endpoint *endpoint) {
    for (pc_monitor *monitor = endpoint->monitors; monitor; monitor = monitor->next) {
        if (monitor->announced == pc_monitor_entered(monitor)) continue;
        monitor->announced = pc_monitor_entered(monitor);
        for (int rank = 0; rank < monitor->size; rank++)
            if (monitor->members[rank].neighbour) send_status(monitor, rank, true);
    }
}

static void on_peer_lost(pc_endpoint *endpoint, int job_rank, enum pc_fault_kind kind, int error) {
    for (pc_monitor *monitor = endpoint->monitors; monitor; monitor = monitor->next) {
        int rank = member_of(monitor, job_rank);
        if (rank < 0 || monitor->members[rank].closed) continue;
        pc_member *member = &monitor->members[rank];
        /* Once it has left, its loss matters only if we have yet to receive some of its messages. */
        if (member->left && member->p2p_promised <= member->p2p_received) {
            member->closed = true;
            continue;
        }
        blame(monitor, kind, kind == PC_NO_DESCRIPTORS ? monitor->rank : rank, 0, error ? pc_strerror(error) : "");
    }
}

static void on_fork(pc_endpoint *endpoint) {
    for (pc_monitor *monitor = endpoint->monitors; monitor; monitor = monitor->next) {
        monitor->fault = (pc_fault){.kind = PC_FORKED};
        atomic_store(&monitor->failed, true);
    }
}

const pc_handlers pc_monitor_handlers = {on_frame, on_heartbeat, on_peer_lost, on_fork};

/* Calls from the program's threads. */

pc_monitor *pc_monitor_open(pc_endpoint *endpoint, uint64_t id, const int *job_ranks, int size, int rank) {
    pc_monitor *monitor = calloc(1, sizeof *monitor + (size_t)size * sizeof(pc_member));
    if (!monitor) return NULL;
    monitor->endpoint = endpoint;
    monitor->id = monitor->history[0].history_hash = id;
    monitor->rank = rank;
    monitor->size = size;
    for (int i = 0; i < size; i++) monitor->members[i].job_rank = job_ranks[i];
    for (int distance = 1; distance < size; distance *= 2)
        monitor->members[(rank + distance) % size].neighbour =
            monitor->members[(rank - distance + size) % size].neighbour = true;
    pthread_mutex_lock(&pc_lock);
    monitor->next = endpoint->monitors;
    endpoint->monitors = monitor;
    pthread_mutex_unlock(&pc_lock);
    return monitor;
}

bool pc_monitor_greet(pc_monitor *monitor, bool impatient) {
    bool connected = true;
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < monitor->size; rank++) {
        pc_peer *peer = peer_of(monitor, rank);
        if (!monitor->members[rank].neighbour || peer->connected) continue;
        connected = false;
        bool dials = impatient || rank > monitor->rank || pc_peer_is_local(peer);
        if (peer->gone) blame(monitor, peer->ended ? PC_DIED : PC_DISCONNECTED, rank, 0, "");
        else if (dials && !peer->sender) send_status(monitor, rank, false);
    }
    pthread_mutex_unlock(&pc_lock);
    return connected;
}

void pc_monitor_close(pc_monitor *monitor) {
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < monitor->size; rank++)
        if (rank != monitor->rank && peer_of(monitor, rank)->sender) send_to(monitor, rank, PC_NO_MONITOR, NULL, 0);
    pc_sockets_close_untaken(monitor->endpoint, monitor->id);
    pc_monitor **link = &monitor->endpoint->monitors;
    while (*link != monitor) link = &(*link)->next;
    *link = monitor->next;
    pthread_mutex_unlock(&pc_lock);
    while (monitor->votes.first) free(pc_votes_pop(&monitor->votes));
    for (pc_sleeper *s; (s = monitor->sleepers); free(s)) monitor->sleepers = s->next;
    free(monitor);
}

void pc_monitor_fail(pc_monitor *monitor, enum pc_fault_kind kind, int rank, uint64_t call, const char *text) {
    pthread_mutex_lock(&pc_lock);
    blame(monitor, kind, rank, call, text);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_raise(pc_monitor *monitor, enum pc_cause cause, uint64_t call, const char *text) {
    pthread_mutex_lock(&pc_lock);
    pc_fault fault = fault_of(monitor, PC_FAILED, monitor->rank, call, text);
    fault.cause = cause;
    set_fault(monitor, &fault);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_stop(pc_monitor *monitor) {
    pthread_mutex_lock(&pc_lock);
    if (!pc_monitor_failed(monitor)) monitor->fault.kind = PC_STOPPED;
    atomic_store_explicit(&monitor->failed, true, memory_order_release);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_probe(pc_monitor *monitor, int rank) {
    pthread_mutex_lock(&pc_lock);
    if (rank != monitor->rank) send_status(monitor, rank, true);
    pthread_mutex_unlock(&pc_lock);
}

static void sleep_unlocked(void) {
    pthread_mutex_unlock(&pc_lock);
    pc_nap(1e-3);
    pthread_mutex_lock(&pc_lock);
}

/* Asks every member for its status, and waits up to 0.5 s for the answers. */
static void ask_members(pc_monitor *monitor) {
    double deadline = pc_now() + 0.5;
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < monitor->size; rank++) {
        monitor->members[rank].heard = rank == monitor->rank;
        if (rank != monitor->rank) send_status(monitor, rank, true);
    }
    for (int rank = 0; rank < monitor->size; rank++)
        while (!monitor->members[rank].heard && !is_gone(monitor, rank) && pc_now() < deadline) sleep_unlocked();
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_time_out(pc_monitor *monitor, uint64_t call, int awaited, const char *text) {
    pc_fault fault = {.kind = PC_TIMEOUT, .reporter = monitor->rank, .call = call};
    snprintf(fault.text, sizeof fault.text, "%s", text);
    if (call) ask_members(monitor);
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < monitor->size && fault.rank_count < PC_FAULT_RANKS; rank++)
        if (rank != monitor->rank && monitor->members[rank].entered < call) fault.ranks[fault.rank_count++] = rank;
    if (!fault.rank_count) fault.ranks[fault.rank_count++] = awaited;
    if (call) read_history(monitor, call, &fault.calls[0]);
    set_fault(monitor, &fault);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_mismatch(pc_monitor *monitor, int rank) {
    double deadline = pc_now() + 2;
    pthread_mutex_lock(&pc_lock);
    send_history(monitor, rank);
    while (!pc_monitor_failed(monitor) && pc_now() < deadline) sleep_unlocked();
    blame_mismatch(monitor, rank, pc_monitor_entered(monitor), NULL);
    pthread_mutex_unlock(&pc_lock);
}

int pc_monitor_who_left(pc_monitor *monitor, uint64_t call, int rank) {
    int left_early = -1;
    pthread_mutex_lock(&pc_lock);
    pc_member *member = &monitor->members[rank];
    /* A member that leaves tells every rank to which it has sent anything over a network. */
    if (member->left ? !call && member->p2p_promised <= member->p2p_received + member->p2p_offered
                     : is_gone(monitor, rank))
        left_early = rank;
    for (int other = monitor->size - 1; other >= 0; other--)
        if (monitor->members[other].left && monitor->members[other].entered < call) left_early = other;
    pthread_mutex_unlock(&pc_lock);
    return left_early;
}

bool pc_monitor_has_left(pc_monitor *monitor, int rank) {
    pthread_mutex_lock(&pc_lock);
    bool left = monitor->members[rank].left || is_gone(monitor, rank);
    pthread_mutex_unlock(&pc_lock);
    return left;
}

int pc_monitor_leave(pc_monitor *monitor) {
    int awaited = -1;
    uint64_t last = pc_monitor_entered(monitor);
    pthread_mutex_lock(&pc_lock);
    monitor->leaving = true;
    for (int rank = 0; rank < monitor->size; rank++) {
        pc_member *member = &monitor->members[rank];
        bool must_confirm = member->neighbour || member->exchanged;
        bool gone = rank != monitor->rank && is_gone(monitor, rank);
        if (rank == monitor->rank || !(must_confirm || member->p2p_sent)) continue;
        if (member->left ? member->entered < last : gone && must_confirm)
            blame(monitor, PC_LEFT, rank, member->left ? member->entered + 1 : last, "");
        /* Whichever of the two is ahead has compared our history hashes by the time it has answered. */
        if (!member->suspected && (gone || (member->saw_us_leave && member->completed >= last))) continue;
        if (gone) blame_mismatch(monitor, rank, last, NULL);
        send_status(monitor, rank, true);
        if (awaited < 0) awaited = rank;
    }
    pthread_mutex_unlock(&pc_lock);
    return awaited;
}

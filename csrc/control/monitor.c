#include <stdio.h>
#include <stdlib.h>

#include "control/internal.h"
#include "base/platform.h"

/* Every payload starts with the sender's rank in the monitor. */
typedef struct {
    int32_t rank;
    uint8_t asks, leaving, saw_you_leave, unused;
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
} report;

static pc_peer *peer_of(pc_monitor *c, int rank) { return &c->endpoint->peers[c->members[rank].job_rank]; }
static bool is_gone(pc_monitor *c, int rank) { return c->members[rank].closed || peer_of(c, rank)->gone; }

static void tell(pc_monitor *c, int rank, int type, const void *payload, size_t size) {
    pc_send_frame(c->endpoint, c->members[rank].job_rank, type, c->id, payload, size);
}

/* The calling thread takes no lock to write the history, so this reads as a seqlock does: the copy
 * is good if the writer, who fills the entry after `entered`, has not come round to it. */
static bool recall(pc_monitor *c, uint64_t call, pc_signature *s) {
    if (call > pc_monitor_entered(c)) return false;
    memcpy(s, pc_monitor_record(c, call), sizeof *s);
    atomic_thread_fence(memory_order_acquire);
    if (pc_monitor_entered(c) - call < PC_HISTORY_LENGTH - 2) return true;
    memset(s, 0, sizeof *s);
    return false;
}

static void send_status(pc_monitor *c, int rank, bool asks) {
    pc_signature last;
    status s = {.rank = c->rank, .asks = asks, .leaving = c->leaving,
                .saw_you_leave = c->members[rank].left, .completed = atomic_load(&c->completed),
                .messages = c->leaving ? c->members[rank].messages_sent : 0};
    while (!recall(c, s.entered = pc_monitor_entered(c), &last)) {}
    s.history_hash = last.history_hash;
    tell(c, rank, PC_STATUS, &s, sizeof s);
}

static void send_fault(pc_monitor *c, int rank) {
    report r = {.rank = c->rank, .fault = c->fault};
    if (r.fault.kind != PC_STOPPED) tell(c, rank, PC_FAULT, &r, sizeof r);
}

static void send_history(pc_monitor *c, int rank) {
    history *h = calloc(1, sizeof *h);
    if (!h) return;
    c->members[rank].suspected = true;
    h->rank = c->rank;
    h->last = pc_monitor_entered(c);
    for (h->first = h->last + 1; h->first > 1; h->first--) {
        pc_signature s;
        if (!recall(c, h->first - 1, &s)) break;
        h->calls[(h->first - 1) % PC_HISTORY_LENGTH] = s;
    }
    tell(c, rank, PC_HISTORY, h, sizeof *h);
    free(h);
}

/* The fault is passed on before this rank can see it and exit, so that the others hear of the
 * cause before they hear of that exit. */
static void adopt(pc_monitor *c, const pc_fault *fault) {
    if (pc_monitor_failed(c)) return;
    c->fault = *fault;
    for (int rank = 0; rank < c->size; rank++)
        if (rank != c->rank && peer_of(c, rank)->route) send_fault(c, rank);
    atomic_store_explicit(&c->failed, true, memory_order_release);
}

static pc_fault fault_of(pc_monitor *c, enum pc_fault_kind kind, int rank, uint64_t call, const char *text) {
    pc_fault fault = {.kind = kind, .reporter = c->rank, .rank_count = 1, .ranks = {rank}, .call = call};
    snprintf(fault.text, sizeof fault.text, "%s", text);
    if (call) recall(c, call, &fault.calls[0]);
    return fault;
}

static void blame(pc_monitor *c, enum pc_fault_kind kind, int rank, uint64_t call, const char *text) {
    pc_fault fault = fault_of(c, kind, rank, call, text);
    adopt(c, &fault);
}

static void blame_mismatch(pc_monitor *c, int rank, uint64_t call, const pc_signature *theirs) {
    pc_fault fault = {.kind = PC_MISMATCH, .reporter = c->rank, .rank_count = 2,
                      .ranks = {c->rank, rank}, .call = call};
    recall(c, call, &fault.calls[0]);
    if (theirs) fault.calls[1] = *theirs;
    adopt(c, &fault);
}

static void receive_status(pc_monitor *c, const status *s) {
    pc_member *m = &c->members[s->rank];
    pc_signature ours;
    m->heard = true;
    m->entered = s->entered;
    m->completed = s->completed;
    m->left = s->leaving;
    m->messages_promised = s->messages;
    m->saw_us_leave = s->saw_you_leave;
    if (pc_monitor_failed(c)) {
        if (s->asks) send_fault(c, s->rank);
    } else if (recall(c, s->entered, &ours) && ours.history_hash != s->history_hash && !m->suspected) {
        send_history(c, s->rank);
    }
    if (s->asks) send_status(c, s->rank, false);
}

static void receive_history(pc_monitor *c, const history *h) {
    pc_signature ours;
    if (pc_monitor_failed(c)) return send_fault(c, h->rank);
    if (h->first > h->last || h->last - h->first >= PC_HISTORY_LENGTH) return;
    for (uint64_t call = h->first; call <= h->last; call++) {
        const pc_signature *theirs = &h->calls[call % PC_HISTORY_LENGTH];
        if (recall(c, call, &ours) && ours.history_hash != theirs->history_hash)
            return blame_mismatch(c, h->rank, call, theirs);
    }
    /* One of us has run so far ahead that the two records share no call. */
    blame_mismatch(c, h->rank, h->last, &h->calls[h->last % PC_HISTORY_LENGTH]);
}

static void receive_fault(pc_monitor *c, const report *r) {
    pc_fault fault = r->fault;
    fault.text[sizeof fault.text - 1] = 0;
    if (fault.kind < PC_MISMATCH || fault.kind >= PC_FORKED || fault.rank_count < 1 ||
        fault.rank_count > PC_FAULT_RANKS || (fault.kind == PC_MISMATCH && fault.rank_count != 2))
        return;
    for (int i = 0; i < fault.rank_count; i++)
        if (fault.ranks[i] < 0 || fault.ranks[i] >= c->size) return;
    adopt(c, &fault);
}

static int member_of(pc_monitor *c, int job_rank) {
    for (int rank = 0; rank < c->size; rank++)
        if (c->members[rank].job_rank == job_rank) return rank;
    return -1;
}

void pc_monitors_receive(pc_endpoint *endpoint, int job_rank, const pc_frame *frame, const void *payload) {
    pc_monitor *c = endpoint->monitors;
    while (c && c->id != frame->monitor) c = c->next;
    if (!c) {
        bool asks = frame->type == PC_STATUS && frame->size == sizeof(status) && ((const status *)payload)->asks;
        if (asks || frame->type == PC_VOTE)
            pc_send_frame(endpoint, job_rank, PC_NO_MONITOR, frame->monitor, NULL, 0);
        return;
    }
    int rank = member_of(c, job_rank);
    if (rank < 0) return;
    if (frame->type == PC_VOTE) return pc_vote_keep(c, rank, frame, payload);
    if (frame->type == PC_NO_MONITOR) c->members[rank].closed = true;
    if (frame->size < sizeof(int32_t) || *(const int32_t *)payload != rank) return;
    if (frame->type == PC_STATUS && frame->size == sizeof(status)) receive_status(c, payload);
    if (frame->type == PC_HISTORY && frame->size == sizeof(history)) receive_history(c, payload);
    if (frame->type == PC_FAULT && frame->size == sizeof(report)) receive_fault(c, payload);
}

/* Finds the mismatches in which no rank waits, such as two roots of one broadcast. */
void pc_monitors_beat(pc_endpoint *endpoint) {
    for (pc_monitor *c = endpoint->monitors; c; c = c->next) {
        if (c->announced == pc_monitor_entered(c)) continue;
        c->announced = pc_monitor_entered(c);
        for (int rank = 0; rank < c->size; rank++)
            if (c->members[rank].neighbour) send_status(c, rank, true);
    }
}

void pc_monitors_lose(pc_endpoint *endpoint, int job_rank, enum pc_fault_kind kind, int error) {
    for (pc_monitor *c = endpoint->monitors; c; c = c->next) {
        int rank = member_of(c, job_rank);
        if (rank < 0 || c->members[rank].closed) continue;
        pc_member *m = &c->members[rank];
        /* After its goodbye, its loss matters only if it still owed us messages. */
        if (m->left && m->messages_promised <= m->messages_received) {
            m->closed = true;
            continue;
        }
        blame(c, kind, kind == PC_NO_DESCRIPTORS ? c->rank : rank, 0, error ? strerror(error) : "");
    }
}

pc_monitor *pc_monitor_open(pc_endpoint *endpoint, uint64_t id, const int *job_ranks, int size, int rank) {
    pc_monitor *c = calloc(1, sizeof *c + (size_t)size * sizeof(pc_member));
    if (!c) return NULL;
    c->endpoint = endpoint;
    c->id = c->history[0].history_hash = id;
    c->rank = rank;
    c->size = size;
    for (int i = 0; i < size; i++) c->members[i].job_rank = job_ranks[i];
    for (int distance = 1; distance < size; distance *= 2)
        c->members[(rank + distance) % size].neighbour =
            c->members[(rank - distance + size) % size].neighbour = true;
    pthread_mutex_lock(&pc_lock);
    c->next = endpoint->monitors;
    endpoint->monitors = c;
    pthread_mutex_unlock(&pc_lock);
    return c;
}

bool pc_monitor_greet(pc_monitor *c) {
    bool connected = true;
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < c->size; rank++) {
        pc_peer *peer = peer_of(c, rank);
        if (!c->members[rank].neighbour || peer->connected) continue;
        connected = false;
        if (peer->gone) blame(c, peer->ended ? PC_DIED : PC_DISCONNECTED, rank, 0, "");
        else if (!peer->route) send_status(c, rank, false);
    }
    pthread_mutex_unlock(&pc_lock);
    return connected;
}

void pc_monitor_close(pc_monitor *c) {
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < c->size; rank++)
        if (rank != c->rank && peer_of(c, rank)->route) tell(c, rank, PC_NO_MONITOR, NULL, 0);
    for (pc_socket *s = pc_sockets; s; s = s->next) { /* data sockets that nobody took */
        const pc_hello *hello = &s->handshake.proof.hello;
        if (s->endpoint == c->endpoint && hello->scope == c->id && hello->purpose != PC_FOR_CONTROL)
            pc_socket_close(s);
    }
    pc_monitor **link = &c->endpoint->monitors;
    while (*link != c) link = &(*link)->next;
    *link = c->next;
    pthread_mutex_unlock(&pc_lock);
    for (pc_vote *vote; (vote = c->votes); free(vote)) c->votes = vote->next;
    free(c);
}

void pc_monitor_fail(pc_monitor *c, enum pc_fault_kind kind, int rank, uint64_t call, const char *text) {
    pthread_mutex_lock(&pc_lock);
    blame(c, kind, rank, call, text);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_raise(pc_monitor *c, enum pc_cause cause, uint64_t call, const char *text) {
    pthread_mutex_lock(&pc_lock);
    pc_fault fault = fault_of(c, PC_FAILED, c->rank, call, text);
    fault.cause = cause;
    adopt(c, &fault);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_stop(pc_monitor *c) {
    pthread_mutex_lock(&pc_lock);
    if (!pc_monitor_failed(c)) c->fault.kind = PC_STOPPED;
    atomic_store_explicit(&c->failed, true, memory_order_release);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_probe(pc_monitor *c, int rank) {
    pthread_mutex_lock(&pc_lock);
    if (rank != c->rank) send_status(c, rank, true);
    pthread_mutex_unlock(&pc_lock);
}

static void nap_unlocked(void) {
    pthread_mutex_unlock(&pc_lock);
    pc_nap(1e-3);
    pthread_mutex_lock(&pc_lock);
}

void pc_monitor_survey(pc_monitor *c) {
    double deadline = pc_now() + 0.5;
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < c->size; rank++) {
        c->members[rank].heard = rank == c->rank;
        if (rank != c->rank) send_status(c, rank, true);
    }
    for (int rank = 0; rank < c->size; rank++)
        while (!c->members[rank].heard && !is_gone(c, rank) && pc_now() < deadline) nap_unlocked();
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_time_out(pc_monitor *c, uint64_t call, int awaited) {
    pc_fault fault = {.kind = PC_TIMEOUT, .reporter = c->rank, .call = call};
    if (call) pc_monitor_survey(c);
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < c->size && fault.rank_count < PC_FAULT_RANKS; rank++)
        if (rank != c->rank && c->members[rank].entered < call) fault.ranks[fault.rank_count++] = rank;
    if (!fault.rank_count) fault.ranks[fault.rank_count++] = awaited;
    if (call) recall(c, call, &fault.calls[0]);
    adopt(c, &fault);
    pthread_mutex_unlock(&pc_lock);
}

void pc_monitor_dispute(pc_monitor *c, int rank) {
    double deadline = pc_now() + 2;
    pthread_mutex_lock(&pc_lock);
    send_history(c, rank);
    while (!pc_monitor_failed(c) && pc_now() < deadline) nap_unlocked();
    blame_mismatch(c, rank, pc_monitor_entered(c), NULL);
    pthread_mutex_unlock(&pc_lock);
}

int pc_monitor_who_left(pc_monitor *c, uint64_t call, int rank) {
    int left_early = -1;
    pthread_mutex_lock(&pc_lock);
    pc_member *m = &c->members[rank];
    /* A member says goodbye to every rank that it has sent anything over a network. */
    if (m->left ? !call && m->messages_promised <= m->messages_received : is_gone(c, rank))
        left_early = rank;
    for (int other = c->size - 1; other >= 0; other--)
        if (c->members[other].left && c->members[other].entered < call) left_early = other;
    pthread_mutex_unlock(&pc_lock);
    return left_early;
}

bool pc_monitor_has_left(pc_monitor *c, int rank) {
    pthread_mutex_lock(&pc_lock);
    bool left = c->members[rank].left || is_gone(c, rank);
    pthread_mutex_unlock(&pc_lock);
    return left;
}

int pc_monitor_leave(pc_monitor *c) {
    int awaited = -1;
    uint64_t last = pc_monitor_entered(c);
    pthread_mutex_lock(&pc_lock);
    c->leaving = true;
    for (int rank = 0; rank < c->size; rank++) {
        pc_member *m = &c->members[rank];
        bool witness = m->neighbour || m->exchanged, gone = rank != c->rank && is_gone(c, rank);
        if (rank == c->rank || !(witness || m->messages_sent)) continue;
        if (m->left ? m->entered < last : gone && witness)
            blame(c, PC_LEFT, rank, m->left ? m->entered + 1 : last, "");
        /* Whichever of the two is ahead has compared our history hashes by the time it has answered. */
        if (!m->suspected && (gone || (m->saw_us_leave && m->completed >= last))) continue;
        if (gone) blame_mismatch(c, rank, last, NULL);
        send_status(c, rank, true);
        if (awaited < 0) awaited = rank;
    }
    pthread_mutex_unlock(&pc_lock);
    return awaited;
}

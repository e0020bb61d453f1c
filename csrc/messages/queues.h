/* The matcher's state, which the files of this folder share. All of it is guarded by `lock`. */
#pragma once
#include <pthread.h>

#include "control/monitor.h"
#include "messages/transfer.h"
#include "transports/transport.h"

typedef struct {
    pc_transfer *first, *last;
} pc_queue;

/* What starts every frame. protocol.c explains the kinds. */
typedef struct {
    enum { PC_EAGER, PC_OFFER, PC_ACCEPT, PC_CHUNK } kind;
    uint64_t tag, size, id;
    char description[PC_DESCRIPTION_BYTES];
} pc_envelope;

/* One direction of the connection with a peer. */
typedef struct {
    enum { PC_BETWEEN_FRAMES, PC_IN_ENVELOPE, PC_BEFORE_CHUNK, PC_IN_CHUNK } position;
    pc_message message;
    struct iovec spans[4];
    pc_message_header chunk_header;
    pc_envelope envelope;
    size_t chunk;  /* the bytes of body in this frame */
    double broken; /* when its message met an error */
} pc_stream_state;

typedef struct {
    pc_transport *transport;
    pc_queue sends;      /* the first is being written */
    pc_queue offered;    /* sends that wait for the peer to accept them */
    pc_queue posted;     /* receives that have not matched */
    pc_queue unexpected; /* messages that have not matched */
    pc_queue accepting;  /* receives that have matched an offer, and have yet to tell the peer */
    pc_queue accepted;   /* and those that have */
    pc_transfer *arriving;
    pc_stream_state in, out;
    bool active;    /* it is in the matcher's list of them */
    bool unflushed; /* some message may not have reached it yet */
    bool dropped;   /* it has left, and a frame to it may have been cut short */
    bool draining;  /* we read all that it has sent */
    double quiet_since, next_check;
} pc_channel_state;

struct pc_matcher {
    pc_monitor *monitor;
    bool (*fits)(const void *message, const void *receive);
    pthread_mutex_t lock;
    _Atomic int contenders; /* threads that wait for the lock */

    pc_queue any_source; /* receives and probes that have not matched */
    pc_queue ended;      /* kept transfers, until they are collected */
    _Atomic bool has_ended;
    uint64_t next_id;
    int turn; /* the source that is looked at first, so that none is starved */
    int *active, active_count; /* the peers that may have transfers in flight */
    double failed_since;

    size_t unattended; /* transfers that the progress thread must see to */
    int waiters;       /* threads in pc_matcher_wait */
    int spinners;      /* threads that are moving transfers on, so that it need not */
    bool polled;       /* a thread sleeps on the sockets of all transfers, so that it need not */
    pthread_t progress_thread;
    pthread_cond_t wake;
    bool started, parked, closing;
    pc_channel_state peers[];
};

static inline void pc_matcher_lock(pc_matcher *matcher) {
    if (!pthread_mutex_trylock(&matcher->lock)) return;
    matcher->contenders++;
    pthread_mutex_lock(&matcher->lock);
    matcher->contenders--;
}

static inline void pc_matcher_unlock(pc_matcher *matcher) { pthread_mutex_unlock(&matcher->lock); }

static inline void pc_queue_push(pc_queue *queue, pc_transfer *t) {
    t->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = t;
    queue->last = t;
}

/* Removes the transfer after `previous`, or the first if that is NULL. */
static inline pc_transfer *pc_queue_cut(pc_queue *queue, pc_transfer *previous) {
    pc_transfer **link = previous ? &previous->next : &queue->first, *t = *link;
    if (t && !(*link = t->next)) queue->last = previous;
    return t;
}

static inline pc_transfer *pc_queue_pop(pc_queue *queue) { return pc_queue_cut(queue, NULL); }

static inline bool pc_queue_remove(pc_queue *queue, const pc_transfer *t) {
    for (pc_transfer *previous = NULL, *at = queue->first; at; previous = at, at = at->next)
        if (at == t) return pc_queue_cut(queue, previous);
    return false;
}

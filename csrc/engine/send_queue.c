#include "engine/send_queue.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>

#include "base/platform.h"
#include "base/spawn.h"
#include "engine/executor.h"

typedef struct queued {
    struct queued *next;
    pc_message message;
    struct iovec spans[2];
    char *copy;
    double broken; /* when its message met an error */
} queued;

typedef struct {
    queued *first, *last;
    bool used;
    double next_check;
} peer_queue;

struct pc_send_queue {
    pc_monitor *monitor;
    pc_transport **transports;
    pthread_mutex_t lock;
    pthread_cond_t posted;
    pthread_t progress_thread;
    bool threaded, started, closing;
    _Atomic size_t pending;
    peer_queue queues[];
};

pc_send_queue *pc_send_queue_open(pc_monitor *monitor, pc_transport **transports, bool threaded) {
    pc_send_queue *q = calloc(1, sizeof *q + (size_t)monitor->size * sizeof(peer_queue));
    if (!q) return NULL;
    q->monitor = monitor;
    q->transports = transports;
    q->threaded = threaded;
    pthread_mutex_init(&q->lock, NULL);
    pthread_cond_init(&q->posted, NULL);
    return q;
}

static void drop_first(pc_send_queue *q, int peer) {
    queued *entry = q->queues[peer].first;
    pc_transport *transport = q->transports[peer];
    q->queues[peer].first = entry->next;
    q->pending--;
    if (entry->message.state) transport->abandon(transport, &entry->message); /* which may go on reading the copy */
    else free(entry->copy);
    free(entry);
}

/* Nobody will receive a message to a rank that has left. */
static bool is_undeliverable(pc_send_queue *q, int peer) {
    peer_queue *line = &q->queues[peer];
    double now = pc_now();
    if (now > line->next_check) pc_monitor_probe(q->monitor, peer), line->next_check = now + 0.25;
    return pc_monitor_failed(q->monitor) || pc_monitor_has_left(q->monitor, peer);
}

static bool deliver(pc_send_queue *q, int peer) {
    bool progress = false;
    for (queued *entry; (entry = q->queues[peer].first); drop_first(q, peer)) {
        pc_message *m = &entry->message;
        size_t before = m->moved;
        if (!m->error) q->transports[peer]->move(q->transports[peer], m);
        progress |= m->moved != before;
        if (m->moved == m->total) continue;
        if (!progress && is_undeliverable(q, peer)) continue;
        if (m->error && !entry->broken) entry->broken = pc_now();
        if (m->error) pc_report_broken(q->monitor, q->transports[peer], m, 0, entry->broken);
        break;
    }
    return progress;
}

static void *run_progress_thread(void *argument) {
    pc_send_queue *q = argument;
    double busy = pc_now();
    pthread_mutex_lock(&q->lock);
    while (!q->closing) {
        if (!q->pending) {
            pthread_cond_wait(&q->posted, &q->lock);
            busy = pc_now();
            continue;
        }
        for (int peer = 0; peer < q->monitor->size; peer++)
            if (deliver(q, peer)) busy = pc_now();
        pthread_mutex_unlock(&q->lock);
        double idle = pc_now() - busy;
        if (idle < 2e-4) sched_yield();
        else pc_nap(fmin(idle / 8, 2e-3));
        pthread_mutex_lock(&q->lock);
    }
    pthread_mutex_unlock(&q->lock);
    return NULL;
}

/* The memory is reserved before any byte leaves, so that a failure cannot cut a message short. */
static int post(pc_send_queue *q, int peer, const void *data, size_t size) {
    peer_queue *line = &q->queues[peer];
    pc_transport *transport = q->transports[peer];
    queued *entry = calloc(1, sizeof *entry);
    if (!entry || !(entry->copy = malloc(size))) {
        free(entry);
        return ENOMEM;
    }
    pc_message *m = &entry->message;
    entry->spans[1] = (struct iovec){(void *)data, size};
    pc_message_start(m, peer, PC_P2P_CHANNEL, true, q->monitor->id, entry->spans, 2);
    if (!line->first && !transport->abandon) transport->move(transport, m);
    if (m->moved < m->total) entry->spans[1].iov_base = memcpy(entry->copy, entry->spans[1].iov_base, entry->spans[1].iov_len);

    *(line->first ? &line->last->next : &line->first) = entry;
    line->last = entry;
    line->used = true;
    q->pending++;
    if (m->moved == m->total) drop_first(q, peer);
    else deliver(q, peer);
    if (!line->first || !q->threaded) return 0;
    if (q->started) return pthread_cond_signal(&q->posted);
    int error = pc_spawn(&q->progress_thread, run_progress_thread, q);
    q->started = !error;
    return error;
}

int pc_send_queue_post(pc_send_queue *q, int peer, const void *data, size_t size) {
    pthread_mutex_lock(&q->lock);
    int error = post(q, peer, data, size);
    pthread_mutex_unlock(&q->lock);
    return error;
}

size_t pc_send_queue_pending(pc_send_queue *q) { return q->pending; }

int pc_send_queue_pump(pc_send_queue *q) {
    int awaited = -1;
    pthread_mutex_lock(&q->lock);
    for (int peer = 0; peer < q->monitor->size; peer++) {
        peer_queue *line = &q->queues[peer];
        pc_transport *transport = q->transports[peer];
        if (!line->used) continue;
        while (deliver(q, peer)) {}
        line->used = line->first || (transport->flushed && !transport->flushed(transport, peer) && !is_undeliverable(q, peer));
        if (line->used) awaited = peer;
    }
    pthread_mutex_unlock(&q->lock);
    return awaited;
}

void pc_send_queue_close(pc_send_queue *q) {
    pthread_mutex_lock(&q->lock);
    q->closing = true;
    pthread_cond_signal(&q->posted);
    pthread_mutex_unlock(&q->lock);
    if (q->started) pthread_join(q->progress_thread, NULL);
    for (int peer = 0; peer < q->monitor->size; peer++)
        while (q->queues[peer].first) drop_first(q, peer);
    pthread_cond_destroy(&q->posted);
    pthread_mutex_destroy(&q->lock);
    free(q);
}

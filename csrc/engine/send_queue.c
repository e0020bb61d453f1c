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
    bool used; /* some message may not have reached the peer yet */
    double next_check;
} peer_queue;

struct pc_send_queue {
    pc_monitor *monitor;
    pc_transport **transports;
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    pthread_t progress_thread;
    bool threaded, started, closing;
    _Atomic size_t pending;
    peer_queue peers[];
};

pc_send_queue *pc_send_queue_open(pc_monitor *monitor, pc_transport **transports, bool threaded) {
    pc_send_queue *queue = calloc(1, sizeof *queue + (size_t)monitor->size * sizeof(peer_queue));
    if (!queue) return NULL;
    queue->monitor = monitor;
    queue->transports = transports;
    queue->threaded = threaded;
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->has_work, NULL);
    return queue;
}

static void drop_first(pc_send_queue *queue, int peer) {
    queued *entry = queue->peers[peer].first;
    pc_transport *transport = queue->transports[peer];
    queue->peers[peer].first = entry->next;
    queue->pending--;
    if (entry->message.state) transport->abandon(transport, &entry->message); /* it may still read the copy */
    else free(entry->copy);
    free(entry);
}

/* Nobody will receive a message to a rank that has left. */
static bool is_undeliverable(pc_send_queue *queue, int peer) {
    peer_queue *to_peer = &queue->peers[peer];
    double now = pc_now();
    if (now > to_peer->next_check) {
        pc_monitor_probe(queue->monitor, peer);
        to_peer->next_check = now + 0.25;
    }
    return pc_monitor_failed(queue->monitor) || pc_monitor_has_left(queue->monitor, peer);
}

static bool deliver(pc_send_queue *queue, int peer) {
    bool progress = false;
    for (queued *entry; (entry = queue->peers[peer].first); drop_first(queue, peer)) {
        pc_message *m = &entry->message;
        size_t before = m->moved;
        if (!m->error) queue->transports[peer]->move(queue->transports[peer], m);
        progress |= m->moved != before;
        if (m->moved == m->total) continue;
        if (!progress && is_undeliverable(queue, peer)) continue;
        if (m->error && !entry->broken) entry->broken = pc_now();
        if (m->error) pc_report_broken(queue->monitor, queue->transports[peer], m, 0, entry->broken);
        break;
    }
    return progress;
}

static void *run_progress_thread(void *argument) {
    pc_send_queue *queue = argument;
    double busy = pc_now();
    pthread_mutex_lock(&queue->lock);
    while (!queue->closing) {
        if (!queue->pending) {
            pthread_cond_wait(&queue->has_work, &queue->lock);
            busy = pc_now();
            continue;
        }
        for (int peer = 0; peer < queue->monitor->size; peer++)
            if (deliver(queue, peer)) busy = pc_now();
        pthread_mutex_unlock(&queue->lock);
        double idle = pc_now() - busy;
        if (idle < 2e-4) sched_yield();
        else pc_nap(fmin(idle / 8, 2e-3));
        pthread_mutex_lock(&queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

/* The memory is reserved before any byte leaves, so that a failure cannot cut a message short. */
static int send_or_queue(pc_send_queue *queue, int peer, const void *data, size_t size) {
    peer_queue *to_peer = &queue->peers[peer];
    pc_transport *transport = queue->transports[peer];
    queued *entry = calloc(1, sizeof *entry);
    if (!entry || !(entry->copy = malloc(size))) {
        free(entry);
        return ENOMEM;
    }
    pc_message *m = &entry->message;
    entry->spans[1] = (struct iovec){(void *)data, size};
    pc_message_start(m, peer, PC_P2P_CHANNEL, true, queue->monitor->id, entry->spans, 2);
    if (!to_peer->first && !transport->abandon) transport->move(transport, m);
    if (m->moved < m->total)
        entry->spans[1].iov_base = memcpy(entry->copy, entry->spans[1].iov_base, entry->spans[1].iov_len);

    *(to_peer->first ? &to_peer->last->next : &to_peer->first) = entry;
    to_peer->last = entry;
    to_peer->used = true;
    queue->pending++;
    if (m->moved == m->total) drop_first(queue, peer);
    else deliver(queue, peer);
    if (!to_peer->first || !queue->threaded) return 0;
    if (queue->started) return pthread_cond_signal(&queue->has_work);
    int error = pc_spawn(&queue->progress_thread, run_progress_thread, queue);
    queue->started = !error;
    return error;
}

int pc_send_queue_post(pc_send_queue *queue, int peer, const void *data, size_t size) {
    pthread_mutex_lock(&queue->lock);
    int error = send_or_queue(queue, peer, data, size);
    pthread_mutex_unlock(&queue->lock);
    return error;
}

size_t pc_send_queue_pending(pc_send_queue *queue) { return queue->pending; }

int pc_send_queue_pump(pc_send_queue *queue) {
    int awaited = -1;
    pthread_mutex_lock(&queue->lock);
    for (int peer = 0; peer < queue->monitor->size; peer++) {
        peer_queue *to_peer = &queue->peers[peer];
        pc_transport *transport = queue->transports[peer];
        if (!to_peer->used) continue;
        while (deliver(queue, peer)) {}
        to_peer->used = to_peer->first ||
                        (transport->flushed && !transport->flushed(transport, peer) && !is_undeliverable(queue, peer));
        if (to_peer->used) awaited = peer;
    }
    pthread_mutex_unlock(&queue->lock);
    return awaited;
}

void pc_send_queue_close(pc_send_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    pthread_cond_signal(&queue->has_work);
    pthread_mutex_unlock(&queue->lock);
    if (queue->started) pthread_join(queue->progress_thread, NULL);
    for (int peer = 0; peer < queue->monitor->size; peer++)
        while (queue->peers[peer].first) drop_first(queue, peer);
    pthread_cond_destroy(&queue->has_work);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

#include "engine/send_queue.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>

#include "engine/executor.h"
#include "base/platform.h"

typedef struct letter {
    struct letter *next;
    pc_message message;
    struct iovec spans[2];
    char *copy;
    double broken; /* when its message met an error */
} letter;

typedef struct {
    letter *first, *last;
    bool used;
    double next_check;
} queue;

struct pc_outbox {
    pc_channel *channel;
    pc_link **links;
    pthread_mutex_t lock;
    pthread_cond_t posted;
    pthread_t courier;
    bool threaded, started, closing;
    _Atomic size_t backlog;
    queue queues[];
};

pc_outbox *pc_outbox_open(pc_channel *channel, pc_link **links, bool threaded) {
    pc_outbox *box = calloc(1, sizeof *box + (size_t)channel->size * sizeof(queue));
    if (!box) return NULL;
    box->channel = channel;
    box->links = links;
    box->threaded = threaded;
    pthread_mutex_init(&box->lock, NULL);
    pthread_cond_init(&box->posted, NULL);
    return box;
}

static void drop_first(pc_outbox *box, int peer) {
    letter *l = box->queues[peer].first;
    pc_link *link = box->links[peer];
    box->queues[peer].first = l->next;
    box->backlog--;
    if (l->message.state) link->abandon(link, &l->message); /* which may go on reading the copy */
    else free(l->copy);
    free(l);
}

/* Nobody will receive a letter to a rank that has left. */
static bool is_undeliverable(pc_outbox *box, int peer) {
    queue *q = &box->queues[peer];
    double now = pc_now();
    if (now > q->next_check) pc_channel_probe(box->channel, peer), q->next_check = now + 0.25;
    return pc_channel_failed(box->channel) || pc_channel_has_left(box->channel, peer);
}

static bool deliver(pc_outbox *box, int peer) {
    bool progress = false;
    for (letter *l; (l = box->queues[peer].first); drop_first(box, peer)) {
        pc_message *m = &l->message;
        size_t before = m->moved;
        if (!m->error) box->links[peer]->move(box->links[peer], m);
        progress |= m->moved != before;
        if (m->moved == m->total) continue;
        if (!progress && is_undeliverable(box, peer)) continue;
        if (m->error && !l->broken) l->broken = pc_now();
        if (m->error) pc_report_broken(box->channel, box->links[peer], m, 0, l->broken);
        break;
    }
    return progress;
}

static void *run_courier(void *argument) {
    pc_outbox *box = argument;
    double busy = pc_now();
    pthread_mutex_lock(&box->lock);
    while (!box->closing) {
        if (!box->backlog) {
            pthread_cond_wait(&box->posted, &box->lock);
            busy = pc_now();
            continue;
        }
        for (int peer = 0; peer < box->channel->size; peer++)
            if (deliver(box, peer)) busy = pc_now();
        pthread_mutex_unlock(&box->lock);
        double idle = pc_now() - busy;
        if (idle < 2e-4) sched_yield();
        else pc_nap(fmin(idle / 8, 2e-3));
        pthread_mutex_lock(&box->lock);
    }
    pthread_mutex_unlock(&box->lock);
    return NULL;
}

/* The memory is reserved before any byte leaves, so that a failure cannot cut a message short. */
static int post(pc_outbox *box, int peer, const void *data, size_t size) {
    queue *q = &box->queues[peer];
    pc_link *link = box->links[peer];
    letter *l = calloc(1, sizeof *l);
    if (!l || !(l->copy = malloc(size))) {
        free(l);
        return ENOMEM;
    }
    pc_message *m = &l->message;
    l->spans[1] = (struct iovec){(void *)data, size};
    pc_message_start(m, peer, PC_MAIL_LANE, true, box->channel->id, l->spans, 2);
    if (!q->first && !link->abandon) link->move(link, m);
    if (m->moved < m->total) l->spans[1].iov_base = memcpy(l->copy, l->spans[1].iov_base, l->spans[1].iov_len);

    *(q->first ? &q->last->next : &q->first) = l;
    q->last = l;
    q->used = true;
    box->backlog++;
    if (m->moved == m->total) drop_first(box, peer);
    else deliver(box, peer);
    if (!q->first || !box->threaded) return 0;
    if (box->started) return pthread_cond_signal(&box->posted);
    int error = pc_spawn(&box->courier, run_courier, box);
    box->started = !error;
    return error;
}

int pc_outbox_post(pc_outbox *box, int peer, const void *data, size_t size) {
    pthread_mutex_lock(&box->lock);
    int error = post(box, peer, data, size);
    pthread_mutex_unlock(&box->lock);
    return error;
}

size_t pc_outbox_backlog(pc_outbox *box) { return box->backlog; }

int pc_outbox_pump(pc_outbox *box) {
    int awaited = -1;
    pthread_mutex_lock(&box->lock);
    for (int peer = 0; peer < box->channel->size; peer++) {
        queue *q = &box->queues[peer];
        pc_link *link = box->links[peer];
        if (!q->used) continue;
        while (deliver(box, peer)) {}
        q->used = q->first || (link->flushed && !link->flushed(link, peer) && !is_undeliverable(box, peer));
        if (q->used) awaited = peer;
    }
    pthread_mutex_unlock(&box->lock);
    return awaited;
}

void pc_outbox_close(pc_outbox *box) {
    pthread_mutex_lock(&box->lock);
    box->closing = true;
    pthread_cond_signal(&box->posted);
    pthread_mutex_unlock(&box->lock);
    if (box->started) pthread_join(box->courier, NULL);
    for (int peer = 0; peer < box->channel->size; peer++)
        while (box->queues[peer].first) drop_first(box, peer);
    pthread_cond_destroy(&box->posted);
    pthread_mutex_destroy(&box->lock);
    free(box);
}

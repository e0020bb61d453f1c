/* The control thread: one poll loop over the sockets of every endpoint, and the clock. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "control/internal.h"
#include "base/platform.h"

pthread_mutex_t pc_lock = PTHREAD_MUTEX_INITIALIZER;

typedef struct {
    pthread_t id;
    int bell[2]; /* a pipe that ends the poll */
    struct pollfd *polled;
    pc_socket **owners;
    size_t capacity;
} control_thread;

static control_thread *running;

static void free_closed_sockets(void) {
    for (pc_socket **link = &pc_sockets, *s; (s = *link);) {
        if (s->state != PC_CLOSED) {
            link = &s->next;
            continue;
        }
        *link = s->next;
        free(s->in.data);
        free(s->out.data);
        free(s);
    }
}

static bool watch(control_thread *t, size_t index, int fd, short events, pc_socket *owner) {
    if (index == t->capacity) {
        size_t capacity = 2 * index + 16;
        struct pollfd *polled = realloc(t->polled, capacity * sizeof *polled);
        if (polled) t->polled = polled;
        pc_socket **owners = realloc(t->owners, capacity * sizeof *owners);
        if (owners) t->owners = owners;
        if (!polled || !owners) return false;
        t->capacity = capacity;
    }
    t->polled[index] = (struct pollfd){fd, events, 0};
    t->owners[index] = owner;
    return true;
}

/* `stalled` is how long this process itself was stopped, which is no peer's silence. */
static void keep_time(double now, double stalled) {
    for (pc_socket *s = pc_sockets; s; s = s->next) {
        if (s->state < PC_CONNECTING || s->state > PC_AWAITS_ANSWER) continue;
        if (now > (s->deadline += stalled)) pc_socket_fail(s, ETIMEDOUT);
    }
    for (pc_endpoint *endpoint = pc_endpoints; endpoint; endpoint = endpoint->next) {
        if (now < endpoint->next_beat) continue;
        if (pc_endpoint_is_overdue(endpoint, now)) pc_endpoint_resume(endpoint, now);
        endpoint->next_beat = now + endpoint->beat;
        pc_monitors_beat(endpoint);
        for (int rank = 0; rank < endpoint->size; rank++) {
            pc_peer *peer = &endpoint->peers[rank];
            if (peer->error) pc_peer_cut_off(endpoint, rank, PC_DISCONNECTED, peer->error);
            if (!peer->route || peer->route->state != PC_OPEN) continue;
            if (stalled > 0) peer->heard = now;
            if (now - peer->heard > endpoint->silence_timeout) pc_peer_cut_off(endpoint, rank, PC_SILENT, 0);
            if (!peer->route->out.size) pc_send_frame(endpoint, rank, PC_PING, 0, NULL, 0);
        }
    }
}

static void *serve(void *argument) {
    control_thread *t = argument;
    pthread_mutex_lock(&pc_lock);
    for (double now = pc_now(); running == t;) {
        free_closed_sockets();
        size_t count = watch(t, 0, t->bell[0], POLLIN, NULL);
        double wait = 1;
        for (pc_socket *s = pc_sockets; s; s = s->next) {
            short events = pc_socket_events(s, now);
            if (events) count += watch(t, count, s->fd, events, s);
        }
        for (pc_endpoint *endpoint = pc_endpoints; endpoint; endpoint = endpoint->next)
            wait = fmin(wait, fmax(endpoint->next_beat - now, 0));

        pthread_mutex_unlock(&pc_lock);
        int ready = poll(t->polled, (nfds_t)count, (int)ceil(wait * 1e3));
        pthread_mutex_lock(&pc_lock);
        if (running != t) break;

        for (size_t i = 0; ready > 0 && i < count; i++) {
            char rings[256];
            if (!t->polled[i].revents) continue;
            if (t->owners[i]) pc_socket_serve(t->owners[i]);
            else while (read(t->bell[0], rings, sizeof rings) > 0) {}
        }
        double before = now;
        now = pc_now();
        keep_time(now, now - before > wait + 0.25 ? now - before : 0);
    }
    pthread_mutex_unlock(&pc_lock);
    return NULL;
}

static void destroy(control_thread *t) {
    close(t->bell[0]);
    close(t->bell[1]);
    free(t->polled);
    free(t->owners);
    free(t);
}

int pc_spawn(pthread_t *id, void *(*body)(void *), void *argument) {
    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(id, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static int start(void) {
    control_thread *t = calloc(1, sizeof *t);
    if (!t || pipe(t->bell)) {
        int error = errno;
        free(t);
        return error;
    }
    for (int end = 0; end < 2; end++) {
        fcntl(t->bell[end], F_SETFL, O_NONBLOCK);
        fcntl(t->bell[end], F_SETFD, FD_CLOEXEC);
    }
    int error = pc_spawn(&t->id, serve, t);
    if (error) destroy(t);
    else running = t;
    return error;
}

int pc_thread_wake(void) {
    if (!running) return start();
    return write(running->bell[1], "", 1) < 0 && errno != EAGAIN ? errno : 0;
}

void pc_thread_retire(void) {
    control_thread *t = running;
    if (t) pc_thread_wake();
    if (pc_endpoints) t = NULL;
    else running = NULL, free_closed_sockets();
    pthread_mutex_unlock(&pc_lock);
    if (!t) return;
    pthread_join(t->id, NULL);
    destroy(t);
}

static void before_fork(void) { pthread_mutex_lock(&pc_lock); }
static void in_parent(void) { pthread_mutex_unlock(&pc_lock); }

/* A child that kept the sockets open would hide its parent's death from the other ranks. */
static void in_child(void) {
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->fd >= 0) close(s->fd);
    for (pc_endpoint *endpoint = pc_endpoints; endpoint; endpoint = endpoint->next)
        for (pc_monitor *c = endpoint->monitors; c; c = c->next) {
            c->fault = (pc_fault){.kind = PC_FORKED};
            atomic_store(&c->failed, true);
        }
    if (running) {
        close(running->bell[0]);
        close(running->bell[1]);
    }
    pc_sockets = NULL;
    pc_endpoints = NULL;
    running = NULL;
    pthread_mutex_unlock(&pc_lock);
}

static void install(void) { pthread_atfork(before_fork, in_parent, in_child); }

void pc_thread_install(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
}

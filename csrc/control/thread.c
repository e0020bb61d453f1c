#include "control/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/platform.h"
#include "base/spawn.h"
#include "control/lock.h"

typedef struct {
    pthread_t id;
    int wakeup[2]; /* a pipe that ends the poll */
    struct pollfd *polled;
    pc_socket **owners; /* of each entry of `polled` */
    size_t capacity;
} control_thread;

pc_endpoint *pc_endpoints;
static control_thread *running;

static void set_running(control_thread *thread) {
    running = thread;
    pc_wakeup_fd = thread ? thread->wakeup[1] : -1;
}

static bool watch(control_thread *thread, size_t index, int fd, short events, pc_socket *owner) {
    if (index == thread->capacity) {
        size_t capacity = 2 * index + 16;
        struct pollfd *polled = realloc(thread->polled, capacity * sizeof *polled);
        if (polled) thread->polled = polled;
        pc_socket **owners = realloc(thread->owners, capacity * sizeof *owners);
        if (owners) thread->owners = owners;
        if (!polled || !owners) return false;
        thread->capacity = capacity;
    }
    thread->polled[index] = (struct pollfd){fd, events, 0};
    thread->owners[index] = owner;
    return true;
}

/* `stalled` is how long this process itself was stopped, which must not count against any peer. */
static void run_timers(double now, double stalled) {
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (pc_socket_is_in_handshake(s) && now > (s->deadline += stalled)) pc_peers_fail_socket(s, ETIMEDOUT);
    for (pc_endpoint *endpoint = pc_endpoints; endpoint; endpoint = endpoint->next)
        if (now >= endpoint->next_heartbeat) pc_peers_heartbeat(endpoint, now, stalled > 0);
}

static void *serve(void *argument) {
    control_thread *thread = argument;
    pthread_mutex_lock(&pc_lock);
    for (double now = pc_now(); running == thread;) {
        pc_sockets_free_closed();
        size_t count = watch(thread, 0, thread->wakeup[0], POLLIN, NULL);
        double wait = 1;
        for (pc_socket *s = pc_sockets; s; s = s->next) {
            short events = pc_socket_events(s, now);
            if (events) count += watch(thread, count, s->connection.fd, events, s);
        }
        for (pc_endpoint *endpoint = pc_endpoints; endpoint; endpoint = endpoint->next)
            wait = fmin(wait, fmax(endpoint->next_heartbeat - now, 0));

        pthread_mutex_unlock(&pc_lock);
        int ready = poll(thread->polled, (nfds_t)count, (int)ceil(wait * 1e3));
        pthread_mutex_lock(&pc_lock);
        if (running != thread) break;

        for (size_t i = 0; ready > 0 && i < count; i++) {
            char wakeups[256];
            if (!thread->polled[i].revents) continue;
            if (thread->owners[i]) pc_peers_serve_socket(thread->owners[i]);
            else while (read(thread->wakeup[0], wakeups, sizeof wakeups) > 0) {}
        }
        double before = now;
        now = pc_now();
        run_timers(now, now - before > wait + 0.25 ? now - before : 0);
    }
    pthread_mutex_unlock(&pc_lock);
    return NULL;
}

static void destroy(control_thread *thread) {
    close(thread->wakeup[0]);
    close(thread->wakeup[1]);
    free(thread->polled);
    free(thread->owners);
    free(thread);
}

int pc_thread_start_or_wake(void) {
    if (running) return pc_wakeup();
    control_thread *thread = calloc(1, sizeof *thread);
    if (!thread || pipe(thread->wakeup)) {
        int error = errno;
        free(thread);
        return error;
    }
    for (int end = 0; end < 2; end++) {
        fcntl(thread->wakeup[end], F_SETFL, O_NONBLOCK);
        fcntl(thread->wakeup[end], F_SETFD, FD_CLOEXEC);
    }
    int error = pc_spawn(&thread->id, serve, thread);
    if (error) destroy(thread);
    else set_running(thread);
    return error;
}

static void before_fork(void) { pthread_mutex_lock(&pc_lock); }
static void after_fork_in_parent(void) { pthread_mutex_unlock(&pc_lock); }

/* A child that kept the sockets open would hide its parent's death from the other ranks. */
static void after_fork_in_child(void) {
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->connection.fd >= 0) close(s->connection.fd);
    for (pc_endpoint *endpoint = pc_endpoints; endpoint; endpoint = endpoint->next)
        endpoint->handlers->on_fork(endpoint);
    if (running) {
        close(running->wakeup[0]);
        close(running->wakeup[1]);
    }
    pc_sockets = NULL;
    pc_endpoints = NULL;
    set_running(NULL);
    pthread_mutex_unlock(&pc_lock);
}

static void install_fork_handlers(void) { pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child); }

void pc_thread_add(pc_endpoint *endpoint) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handlers);
    pthread_mutex_lock(&pc_lock);
    endpoint->next = pc_endpoints;
    pc_endpoints = endpoint;
    pthread_mutex_unlock(&pc_lock);
}

void pc_thread_remove_and_unlock(pc_endpoint *endpoint) {
    for (pc_endpoint **link = &pc_endpoints; *link; link = &(*link)->next)
        if (*link == endpoint) {
            *link = endpoint->next;
            break;
        }
    pc_wakeup();
    control_thread *stopping = pc_endpoints ? NULL : running;
    if (!pc_endpoints) {
        set_running(NULL);
        pc_sockets_free_closed();
    }
    pthread_mutex_unlock(&pc_lock);
    if (!stopping) return;
    pthread_join(stopping->id, NULL);
    destroy(stopping);
}

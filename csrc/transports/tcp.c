#include "transports/tcp.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/platform.h"

enum { UNOPENED = -1, OPENING = -2, SPANS_AT_ONCE = 256, TIMED_BYTES = 8 << 20 };
#define FAST_BYTES_A_SECOND 5e8

/* Collectives use one socket for both directions, so that acknowledgements ride on replies; the lower
 * rank dials it. Point-to-point messages have a socket each way, dialled by the sender. So the sender need
 * not wait for the receiver's call, and can close the socket without unread data causing a reset. */
typedef struct {
    pc_connection collectives, p2p_out, p2p_in; /* a descriptor may be UNOPENED or OPENING */
    int unsent_limit;                           /* as last set on `collectives` */
    size_t received;                            /* on that, since `timed_from` */
    double timed_from;
} sockets;

typedef struct {
    pc_transport transport;
    pc_monitor *monitor;
    bool loopback, near;
    sockets peers[];
} tcp;

static pc_connection *socket_for(tcp *t, const pc_message *m) {
    sockets *s = &t->peers[m->peer];
    return m->channel == PC_COLLECTIVE_CHANNEL ? &s->collectives : m->sending ? &s->p2p_out : &s->p2p_in;
}

/* On a short, fast path BBR's pacing costs up to 30% of the speed, so it gives way to Reno, which needs no privilege.
 * At 1 Gbit BBR is up to 10% the faster. Any other choice of the host's stands. */
static void avoid_pacing(int fd) {
#ifdef TCP_CONGESTION
    char name[16] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name});
    if (!strncmp(name, "bbr", 3)) setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
#else
    (void)fd;
#endif
}

static void time_path(sockets *s, size_t received) {
    if ((s->received += received) < TIMED_BYTES) return;
    double now = pc_now();
    if ((double)s->received > (now - s->timed_from) * FAST_BYTES_A_SECOND) avoid_pacing(s->collectives.fd);
    s->received = 0;
    s->timed_from = now;
}

/* Returns true once the socket is ready. It does not block. */
static bool open_socket(tcp *t, pc_message *m, pc_connection *connection) {
    pc_monitor *monitor = t->monitor;
    bool p2p = m->channel == PC_P2P_CHANNEL, dials = p2p ? m->sending : monitor->rank < m->peer;
    int purpose = p2p ? PC_FOR_P2P : PC_FOR_COLLECTIVES, rank = monitor->members[m->peer].job_rank;
    if (dials && connection->fd == UNOPENED &&
        (m->error = pc_endpoint_dial(monitor->endpoint, rank, PC_DATA_ROUTE, purpose, monitor->id)))
        return false;
    connection->fd = OPENING;
    int error = pc_endpoint_take(monitor->endpoint, &rank, purpose, monitor->id, dials, connection);
    if (error != EAGAIN) m->error = error;
    if (!error && t->loopback) avoid_pacing(connection->fd);
    return !error;
}

static void move(pc_transport *transport, pc_message *m) {
    pc_connection *connection = socket_for((tcp *)transport, m);
    if (connection->fd < 0 && !open_socket((tcp *)transport, m, connection)) return;
    sockets *s = &((tcp *)transport)->peers[m->peer];
    bool collective = m->channel == PC_COLLECTIVE_CHANNEL;
    if (collective && m->sending && s->unsent_limit != m->unsent_limit) {
        s->unsent_limit = m->unsent_limit;
        setsockopt(connection->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &s->unsent_limit, sizeof s->unsent_limit);
    }
    struct iovec *spans = m->spans, capped = *spans;
    size_t count = pc_min((size_t)m->span_count, SPANS_AT_ONCE);
    if (!connection->tls && m->total - m->moved > 1u << 30) { /* macOS refuses a call of 2 GiB or more */
        capped.iov_len = pc_min(capped.iov_len, 1u << 30);
        spans = &capped;
        count = 1;
    }
    ssize_t moved = pc_connection_move(connection, m->sending, spans, count);
    if (moved > 0 && collective && !m->sending && ((tcp *)transport)->near) time_path(s, (size_t)moved);
    if (moved > 0) pc_message_advance(m, (size_t)moved);
    else if (!moved) m->error = ECONNRESET;
    else if (errno != EAGAIN && errno != EINTR) m->error = errno;
}

static int descriptor(pc_transport *transport, const pc_message *m) { return socket_for((tcp *)transport, m)->fd; }

/* The kernel gives up on the unsent data of a closed socket after a minute or two. */
static bool flushed(pc_transport *transport, int peer) {
    int fd = ((tcp *)transport)->peers[peer].p2p_out.fd, unsent = 0;
#ifdef SO_NWRITE
    getsockopt(fd, SOL_SOCKET, SO_NWRITE, &unsent, &(socklen_t){sizeof unsent});
#else
    ioctl(fd, TIOCOUTQ, &unsent);
#endif
    return unsent == 0;
}

static void close_all(pc_transport *transport) {
    tcp *t = (tcp *)transport;
    for (sockets *s = t->peers; s < t->peers + t->monitor->size; s++) {
        pc_connection_close(&s->collectives);
        pc_connection_close(&s->p2p_out);
        pc_connection_close(&s->p2p_in);
    }
    free(t);
}

pc_transport *pc_tcp_open(pc_monitor *monitor, bool loopback, bool near) {
    tcp *t = malloc(sizeof *t + (size_t)monitor->size * sizeof(sockets));
    if (!t) return NULL;
    t->transport = (pc_transport){.move = move, .close = close_all, .descriptor = descriptor, .flushed = flushed};
    t->monitor = monitor;
    t->loopback = loopback;
    t->near = near;
    pc_connection unopened = {UNOPENED, NULL};
    for (int peer = 0; peer < monitor->size; peer++) t->peers[peer] = (sockets){unopened, unopened, unopened, 0, 0, 0};
    return &t->transport;
}

#include "transports/tcp.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/platform.h"

enum { UNASKED = -1, ASKED = -2, SPANS_AT_ONCE = 256 };

/* Collectives share one socket, so that acknowledgements ride on replies; the lower rank dials.
 * Letters have one each way, dialled by the sender, who must not wait for the receiver to call,
 * and who can then close it without unread data turning that into a reset. */
typedef struct {
    int collectives, letters_out, letters_in;
} sockets;

typedef struct {
    pc_link link;
    pc_channel *channel;
    bool loopback;
    sockets peers[];
} tcp;

static int *socket_for(tcp *t, const pc_message *m) {
    sockets *s = &t->peers[m->peer];
    return m->lane == PC_COLLECTIVE_LANE ? &s->collectives : m->sending ? &s->letters_out : &s->letters_in;
}

static bool obtain(tcp *t, pc_message *m, int *fd) {
    pc_channel *c = t->channel;
    bool mail = m->lane == PC_MAIL_LANE, dials = mail ? m->sending : c->rank < m->peer;
    int purpose = mail ? PC_FOR_MAIL : PC_FOR_COLLECTIVES, rank = c->members[m->peer].job_rank;
    if (dials && *fd == UNASKED && (m->error = pc_node_dial(c->node, rank, PC_DATA_ROUTE, purpose, c->id)))
        return false;
    *fd = ASKED;
    int taken = pc_node_take(c->node, &rank, purpose, c->id, dials);
    if (taken >= 0) *fd = taken;
    else if (taken != -EAGAIN) m->error = -taken;
#ifdef TCP_CONGESTION /* BBR's pacing costs loopback a tenth of its speed, and anyone may choose Reno */
    if (taken >= 0 && t->loopback) setsockopt(taken, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
#endif
    return taken >= 0;
}

static void move(pc_link *link, pc_message *m) {
    int *fd = socket_for((tcp *)link, m);
    if (*fd < 0 && !obtain((tcp *)link, m, fd)) return;
    struct iovec *spans = m->spans, capped = *spans;
    size_t count = pc_min((size_t)m->span_count, SPANS_AT_ONCE);
    if (m->total - m->moved > 1u << 30) { /* macOS refuses a call of 2 GiB or more */
        capped.iov_len = pc_min(capped.iov_len, 1u << 30);
        spans = &capped;
        count = 1;
    }
    struct msghdr parts = {.msg_iov = spans, .msg_iovlen = count};
    ssize_t moved = m->sending ? sendmsg(*fd, &parts, MSG_NOSIGNAL) : recvmsg(*fd, &parts, 0);
    if (moved > 0) pc_message_advance(m, (size_t)moved);
    else if (!moved) m->error = ECONNRESET;
    else if (errno != EAGAIN && errno != EINTR) m->error = errno;
}

static size_t arrived(pc_link *link, int peer) {
    pc_message letter = {.peer = peer, .lane = PC_MAIL_LANE};
    int *fd = socket_for((tcp *)link, &letter), unread = 0;
    if (*fd >= 0 || obtain((tcp *)link, &letter, fd)) ioctl(*fd, FIONREAD, &unread);
    return (size_t)unread;
}

static int descriptor(pc_link *link, const pc_message *m) { return *socket_for((tcp *)link, m); }

/* The kernel gives up on the unsent data of a closed socket after a minute or two. */
static bool flushed(pc_link *link, int peer) {
    int fd = ((tcp *)link)->peers[peer].letters_out, unsent = 0;
#ifdef SO_NWRITE
    getsockopt(fd, SOL_SOCKET, SO_NWRITE, &unsent, &(socklen_t){sizeof unsent});
#else
    ioctl(fd, TIOCOUTQ, &unsent);
#endif
    return unsent == 0;
}

static void close_all(pc_link *link) {
    tcp *t = (tcp *)link;
    for (const sockets *s = t->peers; s < t->peers + t->channel->size; s++) {
        if (s->collectives >= 0) close(s->collectives);
        if (s->letters_out >= 0) close(s->letters_out);
        if (s->letters_in >= 0) close(s->letters_in);
    }
    free(t);
}

pc_link *pc_tcp_open(pc_channel *channel, bool loopback) {
    tcp *t = malloc(sizeof *t + (size_t)channel->size * sizeof(sockets));
    if (!t) return NULL;
    t->link = (pc_link){.move = move, .close = close_all, .arrived = arrived,
                        .descriptor = descriptor, .flushed = flushed};
    t->channel = channel;
    t->loopback = loopback;
    for (int peer = 0; peer < channel->size; peer++) t->peers[peer] = (sockets){UNASKED, UNASKED, UNASKED};
    return &t->link;
}

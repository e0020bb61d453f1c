/* The life of one socket: accept or dial, handshake, then frames or parking. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "control/internal.h"
#include "base/platform.h"

enum { STRANGER_LIMIT = 128, BACKLOG_LIMIT = 1 << 22 };

pc_socket *pc_sockets; /* newest first */

static bool would_block(void) { return errno == EAGAIN || errno == EINTR; }

static bool is_control(const pc_socket *s) {
    return s->rank >= 0 && s->handshake.proof.hello.purpose == PC_FOR_CONTROL;
}

static bool append(pc_bytes *bytes, const void *data, size_t size) {
    if (bytes->size + size > bytes->capacity) {
        size_t capacity = 2 * (bytes->size + size);
        char *grown = realloc(bytes->data, capacity);
        if (!grown) return false;
        bytes->data = grown;
        bytes->capacity = capacity;
    }
    if (size) memcpy(bytes->data + bytes->size, data, size);
    bytes->size += size;
    return true;
}

static void consume(pc_bytes *bytes, size_t size) {
    memmove(bytes->data, bytes->data + size, bytes->size -= size);
}

pc_socket *pc_socket_add(pc_endpoint *endpoint, int fd, int state) {
    pc_socket *s = calloc(1, sizeof *s);
    if (!s) {
        if (fd >= 0) close(fd);
        return NULL;
    }
    *s = (pc_socket){.next = pc_sockets, .endpoint = endpoint, .state = state, .fd = fd, .rank = -1};
    if (state != PC_LISTENING) s->deadline = pc_now() + fmax(endpoint->silence_timeout, 10);
    if (fd >= 0) {
        int on = 1;
        fcntl(fd, F_SETFL, O_NONBLOCK);
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
#ifdef SO_NOSIGPIPE
        setsockopt(fd, SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
#endif
    }
    return pc_sockets = s;
}

void pc_socket_close(pc_socket *s) {
    if (s->fd >= 0) {
        /* A poll in progress keeps the socket alive; this frees the port at once. */
        if (s->state == PC_LISTENING) shutdown(s->fd, SHUT_RDWR);
        close(s->fd);
    }
    s->fd = -1;
    s->endpoint = NULL;
    s->state = PC_CLOSED;
}

/* A peer is gone once its last control socket is: another may still hold its last words. But frames
 * may have been lost with a TCP connection, so the peer is made to close any other too. */
static void lose_control_socket(pc_endpoint *endpoint, int rank, bool was_open, int error) {
    pc_peer *peer = &endpoint->peers[rank];
    if (peer->route && peer->route->state == PC_CLOSED) peer->route = NULL;
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint && s->rank == rank && is_control(s)) {
            if (!peer->route) peer->route = s;
            if (was_open && peer->address[PC_CONTROL_ROUTE].storage.ss_family != AF_UNIX) shutdown(s->fd, SHUT_WR);
            return;
        }
    pc_peer_disconnect(endpoint, rank, error);
}

void pc_socket_fail(pc_socket *s, int error) {
    pc_endpoint *endpoint = s->endpoint;
    bool control = is_control(s), was_open = s->state == PC_OPEN;
    pc_socket_close(s);
    if (control) {
        lose_control_socket(endpoint, s->rank, was_open, error);
    } else if (s->dialed) {
        s->endpoint = endpoint;
        s->state = PC_PARKED;
        s->error = error == EAGAIN ? ECONNREFUSED : error;
    }
}

int pc_socket_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope) {
    const pc_address *address = &endpoint->peers[rank].address[route];
    int fd = socket(address->storage.ss_family, SOCK_STREAM, 0), error = errno;
    pc_socket *s = pc_socket_add(endpoint, fd, PC_CONNECTING);
    if (!s) return ENOMEM;
    s->rank = rank;
    s->dialed = true;
    s->handshake.proof.hello = (pc_hello){scope, purpose, endpoint->rank};
    if (purpose == PC_FOR_CONTROL) endpoint->peers[rank].route = s;
    if (fd < 0)
        pc_socket_fail(s, error);
    else if (connect(fd, (const struct sockaddr *)&address->storage, address->size) &&
             errno != EINPROGRESS)
        pc_socket_fail(s, errno);
    else if ((error = pc_thread_wake()))
        pc_socket_fail(s, error);
    return 0;
}

/* A failed write is left for the reading side to find, after any frames still unread. */
static void flush(pc_socket *s) {
    if (s->state != PC_OPEN || !s->out.size) return;
    ssize_t sent = send(s->fd, s->out.data, s->out.size, MSG_NOSIGNAL);
    if (sent > 0) consume(&s->out, (size_t)sent);
    else if (!would_block()) s->out.size = 0;
}

/* After a frame that cannot be queued, the peer gets no other but the news that it is cut off. */
void pc_send_frame(pc_endpoint *endpoint, int rank, int type, uint64_t monitor, const void *payload,
                   size_t size) {
    pc_peer *peer = &endpoint->peers[rank];
    if (!peer->route && !peer->gone && !peer->error && peer->address[PC_CONTROL_ROUTE].size)
        peer->error = pc_socket_dial(endpoint, rank, PC_CONTROL_ROUTE, PC_FOR_CONTROL, endpoint->job);
    pc_socket *s = peer->route;
    if (!s) return;
    if (s->out.size > BACKLOG_LIMIT) peer->error = ENOBUFS;
    if (peer->error && type != PC_CUT) return;
    pc_frame frame = {(uint32_t)type, (uint32_t)size, monitor};
    size_t before = s->out.size;
    if (!append(&s->out, &frame, sizeof frame) || !append(&s->out, payload, size)) {
        s->out.size = before;
        peer->error = ENOMEM;
    }
    flush(s);
    if (s->out.size) pc_thread_wake();
}

static void receive_frame(pc_endpoint *endpoint, int rank, const pc_frame *frame) {
    switch (frame->type) {
    case PC_PING: break;
    case PC_BYE: endpoint->peers[rank].ended = true; break;
    case PC_CUT:
        endpoint->peers[rank].has_cut_us_off = true;
        return pc_peer_cut_off(endpoint, rank, PC_DISCONNECTED, 0);
    default: pc_monitors_receive(endpoint, rank, frame, frame + 1);
    }
}

static void read_frames(pc_socket *s) {
    char chunk[1 << 14];
    ssize_t got = recv(s->fd, chunk, sizeof chunk, 0);
    if (got < 0 && would_block()) return;
    if (got <= 0) return pc_socket_fail(s, got ? errno : ECONNRESET);
    if (!append(&s->in, chunk, (size_t)got)) return pc_socket_fail(s, ENOMEM);
    pc_peer *peer = &s->endpoint->peers[s->rank];
    peer->heard = pc_now();
    while (s->state == PC_OPEN && s->in.size >= sizeof(pc_frame)) {
        const pc_frame *frame = (const pc_frame *)s->in.data;
        if (frame->size > PC_FRAME_LIMIT || frame->size % 8) return pc_socket_fail(s, EPROTO);
        if (s->in.size < sizeof *frame + frame->size) return;
        receive_frame(s->endpoint, s->rank, frame);
        consume(&s->in, sizeof *frame + frame->size);
    }
}

static void establish(pc_socket *s) {
    s->state = is_control(s) ? PC_OPEN : PC_PARKED;
    if (s->state == PC_PARKED) return;
    pc_peer *peer = &s->endpoint->peers[s->rank];
    peer->connected = true;
    peer->gone = false;
    peer->heard = pc_now();
    if (peer->route && peer->route->state != PC_OPEN) { /* overtakes our own dial, and its queue */
        s->out = peer->route->out;
        peer->route->out = (pc_bytes){0};
        peer->route = NULL;
    }
    if (!peer->route) peer->route = s;
    if (peer->cut_off) pc_send_frame(s->endpoint, s->rank, PC_CUT, 0, NULL, 0);
    flush(s);
}

/* Handshake messages are far smaller than an empty socket's buffer. */
static bool send_whole(pc_socket *s, const void *message, size_t size) {
    ssize_t sent = send(s->fd, message, size, MSG_NOSIGNAL);
    if (sent == (ssize_t)size) return true;
    pc_socket_fail(s, sent < 0 ? errno : ENOBUFS);
    return false;
}

static bool receive_whole(pc_socket *s, void *message, size_t size) {
    ssize_t got = recv(s->fd, (char *)message + s->received, size - s->received, 0);
    if (got <= 0) {
        if (!got || !would_block()) pc_socket_fail(s, got ? errno : ECONNRESET);
        return false;
    }
    s->received = (s->received + (size_t)got) % size;
    return s->received == 0;
}

static void answer(pc_socket *s) {
    pc_handshake *h = &s->handshake;
    const pc_hello *hello = &h->proof.hello;
    bool proved = pc_handshake_answer(h, s->endpoint->key);
    /* A joining rank's number is judged by the rendezvous, which can say what is wrong with it. */
    bool belongs = hello->rank >= 0 && (hello->purpose == PC_FOR_JOIN || hello->rank < s->endpoint->size) &&
                   (hello->purpose != PC_FOR_CONTROL || hello->scope == s->endpoint->job);
    if (proved && !belongs) return pc_socket_close(s);
    if (!send_whole(s, h->answer, sizeof h->answer)) return;
    if (!proved) return pc_socket_close(s);
    s->rank = hello->rank;
    establish(s);
}

/* Idle strangers must not use up the descriptors that ranks need: the oldest make way. */
static void evict_strangers(pc_endpoint *endpoint) {
    int room = STRANGER_LIMIT + 3 * endpoint->size;
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint && s->state == PC_AWAITS_PROOF && room-- <= 0) pc_socket_close(s);
}

static void accept_one(pc_socket *listener) {
    int fd = accept(listener->fd, NULL, NULL);
    if (fd < 0) {
        if (errno != EMFILE && errno != ENFILE) return;
        listener->deadline = pc_now() + 0.1;
        return;
    }
    pc_socket *s = pc_socket_add(listener->endpoint, fd, PC_AWAITS_PROOF);
    if (!s) return;
    if (pc_handshake_challenge(&s->handshake)) return pc_socket_close(s);
    send_whole(s, &s->handshake.challenge, sizeof s->handshake.challenge);
    evict_strangers(listener->endpoint);
}

/* Dialling a local port that has no listener yet can be given that very port to dial from. */
static bool is_connected_to_itself(int fd) {
    struct sockaddr_storage ends[2] = {0};
    return !getsockname(fd, (struct sockaddr *)&ends[0], &(socklen_t){sizeof *ends}) &&
           !getpeername(fd, (struct sockaddr *)&ends[1], &(socklen_t){sizeof *ends}) &&
           !memcmp(&ends[0], &ends[1], sizeof *ends);
}

short pc_socket_events(const pc_socket *s, double now) {
    switch (s->state) {
    case PC_LISTENING: return now < s->deadline ? 0 : POLLIN;
    case PC_CONNECTING: return POLLOUT;
    case PC_OPEN: return s->out.size ? POLLIN | POLLOUT : POLLIN;
    case PC_PARKED:
    case PC_CLOSED: return 0;
    default: return POLLIN;
    }
}

void pc_socket_serve(pc_socket *s) {
    pc_handshake *h = &s->handshake;
    int error = 0;
    switch (s->state) {
    case PC_LISTENING: return accept_one(s);
    case PC_CONNECTING:
        getsockopt(s->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
        if (!error && is_connected_to_itself(s->fd)) error = ECONNREFUSED;
        s->state = PC_AWAITS_CHALLENGE;
        break;
    case PC_AWAITS_CHALLENGE:
        if (!receive_whole(s, &h->challenge, sizeof h->challenge)) return;
        error = pc_handshake_prove(h, s->endpoint->key);
        if (!error && send_whole(s, &h->proof, sizeof h->proof)) s->state = PC_AWAITS_ANSWER;
        break;
    case PC_AWAITS_PROOF:
        if (receive_whole(s, &h->proof, sizeof h->proof)) answer(s);
        break;
    case PC_AWAITS_ANSWER:
        if (!receive_whole(s, h->answer, sizeof h->answer)) return;
        if (!(error = pc_handshake_confirm(h, s->endpoint->key))) establish(s);
        break;
    case PC_OPEN:
        flush(s);
        return read_frames(s);
    default: break;
    }
    if (error) pc_socket_fail(s, error);
}

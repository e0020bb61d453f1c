#define _GNU_SOURCE
#include "control/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/platform.h"

enum { UNAUTHENTICATED_LIMIT = 128 };

pc_socket *pc_sockets;

static bool would_block(void) { return errno == EAGAIN || errno == EINTR; }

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

static double handshake_deadline(const pc_job *job) { return pc_now() + fmax(job->silence_timeout, 10); }

static pc_socket *add(pc_endpoint *endpoint, int fd, enum pc_socket_state state, double deadline) {
    pc_socket *s = malloc(sizeof *s);
    if (!s) {
        if (fd >= 0) close(fd);
        return NULL;
    }
    *s = (pc_socket){
        .next = pc_sockets, .endpoint = endpoint, .state = state, .fd = fd, .rank = -1, .deadline = deadline};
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

pc_socket *pc_socket_listen(pc_endpoint *endpoint, int fd) { return add(endpoint, fd, PC_LISTENING, 0); }

pc_socket *pc_socket_dial(pc_endpoint *endpoint, const pc_job *job, int rank, const pc_address *address, int purpose,
                          uint64_t scope, int *error) {
    int fd = socket(address->storage.ss_family, SOCK_STREAM, 0);
    *error = fd < 0 ? errno : 0;
    pc_socket *s = add(endpoint, fd, PC_CONNECTING, handshake_deadline(job));
    if (!s) return NULL;
    s->rank = rank;
    s->dialed = true;
    s->handshake.proof.hello = (pc_hello){scope, purpose, job->rank};
    if (fd >= 0 && connect(fd, (const struct sockaddr *)&address->storage, address->size) && errno != EINPROGRESS)
        *error = errno;
    return s;
}

/* Closing. */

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

void pc_socket_fail(pc_socket *s, int error) {
    pc_endpoint *endpoint = s->endpoint;
    pc_socket_close(s);
    if (!s->dialed) return;
    s->endpoint = endpoint;
    s->state = PC_PARKED;
    s->error = error == EAGAIN ? ECONNREFUSED : error;
}

void pc_sockets_close_untaken(const pc_endpoint *endpoint, uint64_t scope) {
    for (pc_socket *s = pc_sockets; s; s = s->next) {
        const pc_hello *hello = &s->handshake.proof.hello;
        if (s->endpoint == endpoint && hello->scope == scope && hello->purpose != PC_FOR_CONTROL) pc_socket_close(s);
    }
}

void pc_sockets_free_closed(void) {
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

/* Frames. */

bool pc_socket_queue_frame(pc_socket *s, const pc_frame *frame, const void *payload) {
    size_t before = s->out.size;
    if (append(&s->out, frame, sizeof *frame) && append(&s->out, payload, frame->size)) return true;
    s->out.size = before;
    return false;
}

/* A failed write is left for the reading side to find, after any frames still unread. */
void pc_socket_flush(pc_socket *s) {
    if (s->state != PC_OPEN || !s->out.size) return;
    ssize_t sent = send(s->fd, s->out.data, s->out.size, MSG_NOSIGNAL);
    if (sent > 0) consume(&s->out, (size_t)sent);
    else if (!would_block()) s->out.size = 0;
}

static int read_more(pc_socket *s) {
    char chunk[1 << 14];
    ssize_t got = recv(s->fd, chunk, sizeof chunk, 0);
    if (got < 0 && would_block()) return PC_NO_EVENT;
    if (got <= 0) return got ? errno : ECONNRESET;
    return append(&s->in, chunk, (size_t)got) ? PC_READ : ENOMEM;
}

int pc_socket_peek_frame(const pc_socket *s, const pc_frame **frame) {
    const pc_frame *oldest = (const pc_frame *)s->in.data;
    *frame = NULL;
    if (s->state != PC_OPEN || s->in.size < sizeof *oldest) return 0;
    if (oldest->size > PC_FRAME_LIMIT || oldest->size % 8) return EPROTO;
    if (s->in.size >= sizeof *oldest + oldest->size) *frame = oldest;
    return 0;
}

void pc_socket_drop_frame(pc_socket *s) { consume(&s->in, sizeof(pc_frame) + ((const pc_frame *)s->in.data)->size); }

/* The handshake. */

/* Returns 0 or an errno. Handshake messages are far smaller than an empty socket's buffer. */
static int send_whole(pc_socket *s, const void *message, size_t size) {
    ssize_t sent = send(s->fd, message, size, MSG_NOSIGNAL);
    return sent == (ssize_t)size ? 0 : sent < 0 ? errno : ENOBUFS;
}

/* True once all of the message has arrived. Sets *error if the connection has failed. */
static bool receive_whole(pc_socket *s, void *message, size_t size, int *error) {
    ssize_t got = recv(s->fd, (char *)message + s->received, size - s->received, 0);
    if (got <= 0) {
        if (!got || !would_block()) *error = got ? errno : ECONNRESET;
        return false;
    }
    s->received = (s->received + (size_t)got) % size;
    return s->received == 0;
}

static int finish_handshake(pc_socket *s) {
    s->state = pc_socket_is_control(s) ? PC_OPEN : PC_PARKED;
    return s->state == PC_OPEN ? PC_OPENED : PC_NO_EVENT;
}

static bool is_from_our_user(int fd) {
    struct sockaddr_storage own = {0};
    if (getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) || own.ss_family != AF_UNIX) return false;
#ifdef __linux__
    struct ucred peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) && peer.uid == geteuid();
#else
    uid_t user;
    return !getpeereid(fd, &user, &(gid_t){0}) && user == geteuid();
#endif
}

static int admit_client(pc_socket *s) {
    if (!is_from_our_user(s->fd)) return EACCES;
    s->state = PC_OPEN;
    return PC_OPENED;
}

static int answer(pc_socket *s, const pc_job *job) {
    pc_handshake *handshake = &s->handshake;
    const pc_hello *hello = &handshake->proof.hello;
    bool proved = pc_handshake_answer(handshake, job->key);
    /* A joining rank's number is judged by the rendezvous, which can say what is wrong with it. */
    bool belongs = hello->rank >= 0 && (hello->purpose == PC_FOR_JOIN || hello->rank < job->size) &&
                   (hello->purpose != PC_FOR_CONTROL || hello->scope == job->id);
    if (proved && !belongs) return EACCES;
    int error = send_whole(s, handshake->answer, sizeof handshake->answer);
    if (error) return error;
    if (!proved) return EACCES;
    s->rank = hello->rank;
    return finish_handshake(s);
}

/* Connections that never authenticate must not use up the descriptors that ranks need, so beyond a
 * limit the oldest are closed. */
static void limit_unauthenticated(const pc_endpoint *endpoint, const pc_job *job) {
    int room = UNAUTHENTICATED_LIMIT + 3 * job->size;
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint && s->state == PC_AWAITS_PROOF && room-- <= 0) pc_socket_close(s);
}

static void accept_one(pc_socket *listener, const pc_job *job) {
    int fd = accept(listener->fd, NULL, NULL);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE) listener->deadline = pc_now() + 0.1;
        return;
    }
    pc_socket *s = add(listener->endpoint, fd, PC_AWAITS_PROOF, handshake_deadline(job));
    if (!s) return;
    if (pc_handshake_challenge(&s->handshake)) return pc_socket_close(s);
    if (send_whole(s, &s->handshake.challenge, sizeof s->handshake.challenge)) pc_socket_close(s);
    limit_unauthenticated(listener->endpoint, job);
}

/* A dial to a local port with no listener may be given that same port as its source. */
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

int pc_socket_serve(pc_socket *s, const pc_job *job) {
    pc_handshake *handshake = &s->handshake;
    int error = 0;
    switch (s->state) {
    case PC_LISTENING:
        accept_one(s, job);
        return PC_NO_EVENT;
    case PC_CONNECTING:
        getsockopt(s->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
        if (!error && is_connected_to_itself(s->fd)) error = ECONNREFUSED;
        s->state = PC_AWAITS_CHALLENGE;
        return error;
    case PC_AWAITS_CHALLENGE:
        if (!receive_whole(s, &handshake->challenge, sizeof handshake->challenge, &error)) return error;
        if ((error = pc_handshake_prove(handshake, job->key))) return error;
        s->state = PC_AWAITS_ANSWER;
        return send_whole(s, &handshake->proof, sizeof handshake->proof);
    case PC_AWAITS_PROOF:
        if (!receive_whole(s, &handshake->proof, sizeof handshake->proof, &error)) return error;
        return handshake->proof.hello.purpose == PC_FOR_SURVEY ? admit_client(s) : answer(s, job);
    case PC_AWAITS_ANSWER:
        if (!receive_whole(s, handshake->answer, sizeof handshake->answer, &error)) return error;
        if ((error = pc_handshake_confirm(handshake, job->key))) return error;
        return finish_handshake(s);
    case PC_OPEN:
        pc_socket_flush(s);
        return read_more(s);
    default: return PC_NO_EVENT;
    }
}

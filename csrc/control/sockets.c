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

#ifndef POLLRDHUP
#define POLLRDHUP POLLHUP
#endif

enum { UNAUTHENTICATED_LIMIT = 128 };

/* Over TCP the dialer speaks first: it starts TLS, or sends one of the first two bytes. These only save a wrong start.
 * What decides whether a socket may be used is `judge_terms`, from terms that both ends have signed. */
enum { OPENS_PLAIN = 0xf0, OFFERS_TLS /* it sees no need for it */, ASKS_FOR_TLS /* the listener does */ };

pc_socket *pc_sockets;

static bool would_block(void) { return errno == EAGAIN || errno == EINTR; }

static double handshake_deadline(const pc_job *job) { return pc_now() + fmax(job->silence_timeout, 10); }

static pc_socket *add(pc_endpoint *endpoint, int fd, enum pc_socket_state state, double deadline) {
    pc_socket *s = malloc(sizeof *s);
    if (!s) {
        if (fd >= 0) close(fd);
        return NULL;
    }
    *s = (pc_socket){.next = pc_sockets, .endpoint = endpoint, .state = state, .connection.fd = fd, .rank = -1,
                     .deadline = deadline};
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
    s->handshake.proof.callee = rank;
    if (fd >= 0 && connect(fd, (const struct sockaddr *)&address->storage, address->size) && errno != EINPROGRESS)
        *error = errno;
    return s;
}

/* Closing. */

void pc_socket_close(pc_socket *s) {
    /* A poll in progress keeps the socket alive; this frees the port at once. */
    if (s->state == PC_LISTENING) shutdown(s->connection.fd, SHUT_RDWR);
    pc_connection_close(&s->connection);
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
    if (pc_bytes_append(&s->out, frame, sizeof *frame) && pc_bytes_append(&s->out, payload, frame->size)) return true;
    s->out.size = before;
    return false;
}

/* A failed write is left for the reading side to find, after any frames still unread. */
void pc_socket_flush(pc_socket *s) {
    if (s->state != PC_OPEN || !s->out.size) return;
    ssize_t sent = pc_connection_send(&s->connection, s->out.data, s->out.size);
    if (sent > 0) pc_bytes_consume(&s->out, (size_t)sent);
    else if (!would_block()) s->out.size = 0;
}

static int read_more(pc_socket *s) {
    char chunk[1 << 14];
    ssize_t got = pc_connection_receive(&s->connection, chunk, sizeof chunk);
    if (got < 0 && would_block()) return PC_NO_EVENT;
    if (got <= 0) return got ? errno : ECONNRESET;
    return pc_bytes_append(&s->in, chunk, (size_t)got) ? PC_READ : ENOMEM;
}

int pc_socket_peek_frame(const pc_socket *s, const pc_frame **frame) {
    const pc_frame *oldest = (const pc_frame *)s->in.data;
    *frame = NULL;
    if (s->state != PC_OPEN || s->in.size < sizeof *oldest) return 0;
    if (oldest->size > PC_FRAME_LIMIT || oldest->size % 8) return EPROTO;
    if (s->in.size >= sizeof *oldest + oldest->size) *frame = oldest;
    return 0;
}

void pc_socket_drop_frame(pc_socket *s) {
    pc_bytes_consume(&s->in, sizeof(pc_frame) + ((const pc_frame *)s->in.data)->size);
}

/* The handshake. */

/* Returns 0 or an errno. Handshake messages are far smaller than an empty socket's buffer. */
static int send_whole(pc_socket *s, const void *message, size_t size) {
    ssize_t sent = pc_connection_send(&s->connection, message, size);
    return sent == (ssize_t)size ? 0 : sent < 0 ? errno : ENOBUFS;
}

/* True once all of the message has arrived. Sets *error if the connection has failed. */
static bool receive_whole(pc_socket *s, void *message, size_t size, int *error) {
    ssize_t got = pc_connection_receive(&s->connection, (char *)message + s->received, size - s->received);
    if (got <= 0) {
        if (!got || !would_block()) *error = got ? errno : ECONNRESET;
        return false;
    }
    s->received = (s->received + (size_t)got) % size;
    return s->received == 0;
}

/* Returns 0, or why two ends that have the key may not use this socket. */
static int judge_terms(const pc_socket *s) {
    unsigned listener = s->handshake.challenge.terms, dialer = s->handshake.proof.terms;
    if ((listener ^ dialer) & PC_ENCRYPTS) return PC_ENCRYPT_DIFFERS;
    if (s->connection.tls || !(dialer & PC_ENCRYPTS) || !((listener | dialer) & PC_IS_AFAR)) return 0;
    return pc_tls_is_available() ? PC_NO_OPENSSL_THERE : PC_NO_OPENSSL_HERE;
}

static int finish_handshake(pc_socket *s) {
    int error = judge_terms(s);
    if (error) return error;
    if (!s->dialed) s->rank = s->handshake.proof.hello.rank;
    s->state = pc_socket_is_control(s) ? PC_OPEN : PC_PARKED;
    return s->state == PC_OPEN ? PC_OPENED : PC_NO_EVENT;
}

static bool is_unix(int fd) {
    struct sockaddr_storage own = {0};
    return !getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) && own.ss_family == AF_UNIX;
}

static bool is_from_our_user(int fd) {
    if (!is_unix(fd)) return false;
#ifdef __linux__
    struct ucred peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) && peer.uid == geteuid();
#else
    uid_t user;
    return !getpeereid(fd, &user, &(gid_t){0}) && user == geteuid();
#endif
}

static int admit_client(pc_socket *s) {
    if (!is_from_our_user(s->connection.fd)) return EACCES;
    s->state = PC_OPEN;
    return PC_OPENED;
}

static int answer(pc_socket *s, const pc_job *job) {
    pc_handshake *handshake = &s->handshake;
    const pc_hello *hello = &handshake->proof.hello;
    bool proved = pc_handshake_answer(handshake, job->key);
    /* A joining rank's number is judged by the rendezvous, which can say what is wrong with it. */
    bool is_for_us = hello->rank < job->size && handshake->proof.callee == job->rank;
    bool belongs = hello->rank >= 0 && (hello->purpose == PC_FOR_JOIN || is_for_us) &&
                   (hello->purpose != PC_FOR_CONTROL || hello->scope == job->id);
    if (proved && !belongs) return EACCES;
    int error = send_whole(s, handshake->answer, sizeof handshake->answer);
    if (error) return error;
    if (!proved) return EACCES;
    return finish_handshake(s);
}

static uint16_t terms_of(int fd, const pc_job *job) {
    return (job->encrypts ? PC_ENCRYPTS : 0) | (pc_address_is_afar(fd) ? PC_IS_AFAR : 0);
}

static bool needs_tls(unsigned terms) { return terms == (PC_ENCRYPTS | PC_IS_AFAR); }

static int send_byte(pc_socket *s, uint8_t byte) { return send_whole(s, &byte, 1); }

/* Starts the exchange of handshake.h. */
static int authenticate(pc_socket *s) {
    s->state = s->dialed ? PC_AWAITS_CHALLENGE : PC_AWAITS_PROOF;
    if (s->dialed) return 0;
    int error = pc_handshake_challenge(&s->handshake);
    return error ? error : send_whole(s, &s->handshake.challenge, sizeof s->handshake.challenge);
}

static int secure(pc_socket *s) {
    int error = pc_tls_handshake(s->connection.tls);
    return error == EAGAIN ? 0 : error ? error : authenticate(s);
}

static int start_tls(pc_socket *s, const pc_job *job) {
    uint8_t psk[PC_PSK_BYTES];
    pc_handshake_psk(job->key, psk);
    /* Two heartbeats longer, so that a peer that falls silent in mid-record is reported as silent. */
    double patience = job->silence_timeout + fmin(job->silence_timeout / 2, 2);
    s->connection.tls = pc_tls_open(s->connection.fd, psk, s->dialed, patience);
    return s->connection.tls ? secure(s) : ENOMEM;
}

static int send_opening(pc_socket *s, const pc_job *job) {
    unsigned terms = s->handshake.proof.terms = terms_of(s->connection.fd, job);
    if (is_unix(s->connection.fd)) return authenticate(s);
    s->state = PC_AWAITS_OPENING;
    if (needs_tls(terms) && pc_tls_is_available()) return start_tls(s, job);
    return send_byte(s, terms == PC_ENCRYPTS ? OFFERS_TLS : OPENS_PLAIN);
}

/* Without OpenSSL on one end, the two go on in plain text just far enough to tell each other so. */
static int receive_opening(pc_socket *s, const pc_job *job) {
    uint8_t first[4096];
    ssize_t got = recv(s->connection.fd, first, 1, MSG_PEEK);
    if (got <= 0) return !got ? ECONNRESET : would_block() ? 0 : errno;
    if (pc_tls_starts_with(*first) && (s->dialed ? s->connection.tls != NULL : pc_tls_is_available())) {
        s->state = PC_SECURING;
        return s->dialed ? secure(s) : start_tls(s, job);
    }
    if (s->dialed && (*first != ASKS_FOR_TLS || s->connection.tls)) {
        pc_tls_free(s->connection.tls);
        s->connection.tls = NULL;
        return authenticate(s);
    }
    if (recv(s->connection.fd, first, pc_tls_starts_with(*first) ? sizeof first : 1, 0) < 0) return errno;
    if (s->dialed) return pc_tls_is_available() ? start_tls(s, job) : send_byte(s, OPENS_PLAIN);
    bool asks = *first == OFFERS_TLS && needs_tls(s->handshake.challenge.terms) && pc_tls_is_available();
    return asks ? send_byte(s, ASKS_FOR_TLS) : authenticate(s);
}

/* Connections that never authenticate must not use up the descriptors that ranks need, so beyond a
 * limit the oldest are closed. */
static void limit_unauthenticated(const pc_endpoint *endpoint, const pc_job *job) {
    int room = UNAUTHENTICATED_LIMIT + 3 * job->size;
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint && !s->dialed && pc_socket_is_in_handshake(s) && room-- <= 0) pc_socket_close(s);
}

static void accept_one(pc_socket *listener, const pc_job *job) {
    int fd = accept(listener->connection.fd, NULL, NULL);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE) listener->deadline = pc_now() + 0.1;
        return;
    }
    pc_socket *s = add(listener->endpoint, fd, PC_AWAITS_OPENING, handshake_deadline(job));
    if (!s) return;
    s->handshake.challenge.terms = terms_of(fd, job);
    if (is_unix(fd) && authenticate(s)) pc_socket_close(s);
    limit_unauthenticated(listener->endpoint, job);
}

/* A dial to a local port with no listener may be given that same port as its source. */
static bool is_connected_to_itself(int fd) {
    struct sockaddr_storage ends[2] = {0};
    return !getsockname(fd, (struct sockaddr *)&ends[0], &(socklen_t){sizeof *ends}) &&
           !getpeername(fd, (struct sockaddr *)&ends[1], &(socklen_t){sizeof *ends}) &&
           !memcmp(&ends[0], &ends[1], sizeof *ends);
}

/* Is it a newcomer's or a beacon's, which nobody needs once its dialer has hung up? */
static bool is_caller(const pc_socket *s) {
    const pc_hello *hello = &s->handshake.proof.hello;
    return !s->dialed && hello->purpose == PC_FOR_JOIN && hello->scope != 0;
}

short pc_socket_events(const pc_socket *s, double now) {
    switch (s->state) {
    case PC_LISTENING: return now < s->deadline ? 0 : POLLIN;
    case PC_CONNECTING: return POLLOUT;
    case PC_OPEN: return s->out.size ? POLLIN | POLLOUT : POLLIN;
    case PC_PARKED: return is_caller(s) ? POLLRDHUP : 0;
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
        getsockopt(s->connection.fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
        if (!error && is_connected_to_itself(s->connection.fd)) error = ECONNREFUSED;
        return error ? error : send_opening(s, job);
    case PC_AWAITS_OPENING: return receive_opening(s, job);
    case PC_SECURING: return secure(s);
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
    case PC_PARKED: return is_caller(s) ? ECONNRESET : PC_NO_EVENT;
    default: return PC_NO_EVENT;
    }
}

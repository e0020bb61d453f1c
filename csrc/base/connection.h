/* A connected, non-blocking socket, with or without TLS. It serves one thread at a time. */
#pragma once
#include "base/platform.h"
#include "base/tls.h"

typedef struct {
    int fd;      /* negative if there is none */
    pc_tls *tls; /* or NULL */
} pc_connection;

/* Why a connection was refused by an end that has the job's key. These go wherever an errno does. */
enum { PC_ENCRYPT_DIFFERS = 1001, PC_NO_OPENSSL_HERE, PC_NO_OPENSSL_THERE };
const char *pc_strerror(int error);

/* As sendmsg or recvmsg. tls.h has two rules for callers: repeat the bytes that a send did not count, and
 * receive until EAGAIN before a poll. */
static inline ssize_t pc_connection_move(pc_connection *connection, bool sending, struct iovec *spans, size_t count) {
    if (connection->tls) return (sending ? pc_tls_send : pc_tls_receive)(connection->tls, spans, count);
    struct msghdr parts = {.msg_iov = spans, .msg_iovlen = count};
    return sending ? sendmsg(connection->fd, &parts, MSG_NOSIGNAL) : recvmsg(connection->fd, &parts, 0);
}

static inline ssize_t pc_connection_send(pc_connection *connection, const void *data, size_t size) {
    return pc_connection_move(connection, true, &(struct iovec){(void *)data, size}, 1);
}

static inline ssize_t pc_connection_receive(pc_connection *connection, void *data, size_t size) {
    return pc_connection_move(connection, false, &(struct iovec){data, size}, 1);
}

static inline bool pc_connection_may_hold_more(const pc_connection *connection) {
    return connection->tls && pc_tls_may_hold_more(connection->tls);
}

/* As pc_connection_send or pc_connection_receive, but waits up to `seconds` before it fails with EAGAIN. */
ssize_t pc_connection_move_within(pc_connection *connection, bool sending, void *data, size_t size, double seconds);

void pc_connection_close(pc_connection *connection); /* it may be closed already */

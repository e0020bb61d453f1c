#include "base/connection.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <string.h>

const char *pc_strerror(int error) {
    switch (error) {
    case EBADMSG: return "data was changed on its way, and failed TLS's check";
    case PC_ENCRYPT_DIFFERS: return "the two ends disagree on encrypt";
    case PC_NO_OPENSSL_HERE: return "this host has no usable OpenSSL";
    case PC_NO_OPENSSL_THERE: return "the other host has no usable OpenSSL";
    default: return strerror(error);
    }
}

ssize_t pc_connection_move_within(pc_connection *connection, bool sending, void *data, size_t size, double seconds) {
    for (double deadline = pc_now() + seconds;;) {
        ssize_t moved = pc_connection_move(connection, sending, &(struct iovec){data, size}, 1);
        if (moved >= 0 || (errno != EAGAIN && errno != EINTR)) return moved;
        double left = deadline - pc_now();
        errno = EAGAIN;
        if (left <= 0) return -1;
        poll(&(struct pollfd){connection->fd, sending ? POLLOUT : POLLIN, 0}, 1, (int)ceil(fmin(left, 0.1) * 1e3));
    }
}

void pc_connection_close(pc_connection *connection) {
    pc_tls_free(connection->tls);
    if (connection->fd >= 0) close(connection->fd);
    *connection = (pc_connection){-1, NULL};
}

#define _GNU_SOURCE
#include "control/beacon.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>

#include "base/platform.h"
#include "control/lock.h"
#include "control/peers.h"

#ifdef __APPLE__
#define TCP_KEEPIDLE TCP_KEEPALIVE
#endif

enum { REDIAL_MILLISECONDS = 100, UNANSWERED_LIMIT = 10 };

/* A dial that has had no answer stops no other, since TCP retries too seldom. We keep the latest few of those. */
static bool needs_dial(const pc_endpoint *endpoint, int rank) {
    bool answered = false;
    int room = UNANSWERED_LIMIT;
    pthread_mutex_lock(&pc_lock);
    for (pc_socket *s = pc_sockets; s; s = s->next) {
        if (s->endpoint != endpoint || s->rank != rank) continue;
        if (s->state != PC_CONNECTING) answered |= !s->error;
        else if (--room <= 0) pc_socket_close(s);
    }
    pthread_mutex_unlock(&pc_lock);
    return !answered;
}

static void dial(pc_endpoint *endpoint, const char *host, const uint16_t *ports, int port_count, uint64_t scope) {
    struct addrinfo *found;
    if (getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found)) return;
    int rank = 0;
    for (const struct addrinfo *entry = found; entry; entry = entry->ai_next) {
        char numeric[NI_MAXHOST];
        if (getnameinfo(entry->ai_addr, entry->ai_addrlen, numeric, sizeof numeric, NULL, 0, NI_NUMERICHOST)) continue;
        for (int i = 0; i < port_count && rank < endpoint->job.size; i++, rank++) {
            pc_address address;
            if (!pc_address_parse(&address, numeric, strlen(numeric), ports[i]) || !needs_dial(endpoint, rank))
                continue;
            pc_endpoint_locate(endpoint, rank, PC_CONTROL_ROUTE, &address);
            pc_endpoint_dial(endpoint, rank, PC_CONTROL_ROUTE, PC_FOR_JOIN, scope);
        }
    }
    freeaddrinfo(found);
}

/* Takes the outcome of every dial, and returns one of the connections, or else a descriptor of -1. */
static pc_connection take(pc_endpoint *endpoint, uint64_t scope) {
    pc_connection kept = {-1, NULL}, taken;
    for (int rank = -1, error; (error = pc_endpoint_take(endpoint, &rank, PC_FOR_JOIN, scope, true, &taken)) != EAGAIN;
         rank = -1) {
        if (error) continue;
        pc_connection_close(&kept);
        kept = taken;
    }
    return kept;
}

/* Makes the connection fail within 3 s if the other host vanishes. */
static void keep_alive(int fd) {
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){2}, sizeof(int));
#ifdef TCP_USER_TIMEOUT
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){3000}, sizeof(int));
#endif
}

void pc_beacon_run(pc_endpoint *endpoint, const char *host, const uint16_t *ports, int port_count, uint64_t scope,
                   const char *message, size_t size, int stop) {
    struct pollfd polled[2] = {{stop, POLLIN, 0}};
    while (!polled[0].revents) {
        dial(endpoint, host, ports, port_count, scope);
        poll(polled, 1, REDIAL_MILLISECONDS);
        pc_connection connection = take(endpoint, scope);
        if (connection.fd < 0) continue;
        keep_alive(connection.fd);
        polled[1] = (struct pollfd){connection.fd, POLLIN, 0}; /* the other end sends nothing, and only closes */
        if (pc_connection_send(&connection, message, size) == (ssize_t)size) poll(polled, 2, -1);
        pc_connection_close(&connection);
    }
}

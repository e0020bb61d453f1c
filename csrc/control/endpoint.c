#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

pc_endpoint *pc_endpoints;

pc_endpoint *pc_endpoint_open(const uint8_t *key, int rank, int size, double silence_timeout) {
    pc_endpoint *endpoint = calloc(1, sizeof *endpoint + (size_t)size * sizeof(pc_peer));
    if (!endpoint) return NULL;
    memcpy(endpoint->key, key, sizeof endpoint->key);
    endpoint->rank = rank;
    endpoint->size = size;
    endpoint->silence_timeout = silence_timeout;
    endpoint->beat = 1;
    pc_thread_install();
    pthread_mutex_lock(&pc_lock);
    endpoint->next = pc_endpoints;
    pc_endpoints = endpoint;
    pthread_mutex_unlock(&pc_lock);
    return endpoint;
}

void pc_endpoint_close(pc_endpoint *endpoint) {
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < endpoint->size; rank++)
        if (endpoint->peers[rank].route) pc_send_frame(endpoint, rank, PC_BYE, 0, NULL, 0);
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint) pc_socket_close(s);
    for (pc_endpoint **link = &pc_endpoints; *link; link = &(*link)->next)
        if (*link == endpoint) {
            *link = endpoint->next;
            break;
        }
    free(endpoint);
    pc_thread_retire();
}

void pc_endpoint_start(pc_endpoint *endpoint, uint64_t job, double beat) {
    pthread_mutex_lock(&pc_lock);
    endpoint->job = job;
    endpoint->beat = beat;
    endpoint->next_beat = 0;
    if (endpoint->size > 1) pc_thread_wake(); /* it may be asleep for longer than a beat */
    pthread_mutex_unlock(&pc_lock);
}

void pc_endpoint_locate(pc_endpoint *endpoint, int rank, enum pc_route route, const pc_address *address) {
    pthread_mutex_lock(&pc_lock);
    endpoint->peers[rank].address[route] = *address;
    pthread_mutex_unlock(&pc_lock);
}

int pc_endpoint_listen(pc_endpoint *endpoint, int fd) {
    pthread_mutex_lock(&pc_lock);
    int error = pc_socket_add(endpoint, fd, PC_LISTENING) ? pc_thread_wake() : ENOMEM;
    pthread_mutex_unlock(&pc_lock);
    return error;
}

void pc_endpoint_unlisten(pc_endpoint *endpoint, int fd) {
    pthread_mutex_lock(&pc_lock);
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint && s->state == PC_LISTENING && s->fd == fd) pc_socket_close(s);
    pc_thread_wake();
    pthread_mutex_unlock(&pc_lock);
}

int pc_endpoint_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope) {
    pthread_mutex_lock(&pc_lock);
    int error = pc_socket_dial(endpoint, rank, route, purpose, scope);
    pthread_mutex_unlock(&pc_lock);
    return error;
}

int pc_endpoint_take(pc_endpoint *endpoint, int *rank, int purpose, uint64_t scope, bool dialed) {
    int result = -EAGAIN;
    pthread_mutex_lock(&pc_lock);
    for (pc_socket *s = pc_sockets; s; s = s->next) {
        const pc_hello *hello = &s->handshake.proof.hello;
        if (s->endpoint != endpoint || s->state != PC_PARKED || s->dialed != dialed ||
            hello->purpose != purpose || hello->scope != scope || (*rank >= 0 && *rank != s->rank))
            continue;
        *rank = s->rank;
        result = s->error ? -s->error : s->fd;
        s->fd = -1;
        pc_socket_close(s);
        break;
    }
    pthread_mutex_unlock(&pc_lock);
    return result;
}

#include "control/endpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "control/lock.h"
#include "control/thread.h"

pc_endpoint *pc_endpoint_open(const uint8_t *key, int rank, int size, double silence_timeout, bool encrypts,
                              const pc_handlers *handlers) {
    pc_endpoint *endpoint = calloc(1, sizeof *endpoint + (size_t)size * sizeof(pc_peer));
    if (!endpoint) return NULL;
    endpoint->job = (pc_job){.rank = rank, .size = size, .silence_timeout = silence_timeout, .encrypts = encrypts};
    memcpy(endpoint->job.key, key, sizeof endpoint->job.key);
    endpoint->heartbeat_seconds = 1;
    endpoint->handlers = handlers;
    pc_thread_add(endpoint);
    return endpoint;
}

void pc_endpoint_close(pc_endpoint *endpoint) {
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < endpoint->job.size; rank++)
        if (endpoint->peers[rank].sender) pc_peer_send(endpoint, rank, PC_BYE, 0, NULL, 0);
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint) pc_socket_close(s);
    pc_thread_remove_and_unlock(endpoint);
    free(endpoint->survey);
    free(endpoint);
}

void pc_endpoint_start(pc_endpoint *endpoint, uint64_t job, double heartbeat_seconds) {
    pthread_mutex_lock(&pc_lock);
    endpoint->job.id = job;
    endpoint->heartbeat_seconds = heartbeat_seconds;
    endpoint->next_heartbeat = 0;
    if (endpoint->job.size > 1) pc_thread_start_or_wake(); /* its poll may outlast the first heartbeat */
    pthread_mutex_unlock(&pc_lock);
}

void pc_endpoint_locate(pc_endpoint *endpoint, int rank, enum pc_route route, const pc_address *address) {
    pthread_mutex_lock(&pc_lock);
    endpoint->peers[rank].address[route] = *address;
    pthread_mutex_unlock(&pc_lock);
}

int pc_endpoint_listen(pc_endpoint *endpoint, int fd) {
    pthread_mutex_lock(&pc_lock);
    int error = pc_socket_listen(endpoint, fd) ? pc_thread_start_or_wake() : ENOMEM;
    pthread_mutex_unlock(&pc_lock);
    return error;
}

void pc_endpoint_unlisten(pc_endpoint *endpoint, int fd) {
    pthread_mutex_lock(&pc_lock);
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint && s->state == PC_LISTENING && s->connection.fd == fd) pc_socket_close(s);
    pc_thread_start_or_wake();
    pthread_mutex_unlock(&pc_lock);
}

int pc_endpoint_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope) {
    pthread_mutex_lock(&pc_lock);
    pc_socket *s = pc_peer_dial(endpoint, rank, route, purpose, scope);
    int error = s && s->state == PC_CONNECTING ? pc_thread_start_or_wake() : 0;
    if (error) pc_peers_fail_socket(s, error);
    pthread_mutex_unlock(&pc_lock);
    return s ? 0 : ENOMEM;
}

int pc_endpoint_take(pc_endpoint *endpoint, int *rank, int purpose, uint64_t scope, bool dialed,
                     pc_connection *connection) {
    int result = EAGAIN;
    pthread_mutex_lock(&pc_lock);
    for (pc_socket *s = pc_sockets; s; s = s->next) {
        const pc_hello *hello = &s->handshake.proof.hello;
        if (s->endpoint != endpoint || s->state != PC_PARKED || s->dialed != dialed ||
            hello->purpose != purpose || hello->scope != scope || (*rank >= 0 && *rank != s->rank))
            continue;
        *rank = s->rank;
        if (!(result = s->error)) *connection = s->connection;
        s->connection = (pc_connection){-1, NULL};
        pc_socket_close(s);
        break;
    }
    pthread_mutex_unlock(&pc_lock);
    return result;
}

int pc_endpoint_refusal(pc_endpoint *endpoint, int rank) {
    pthread_mutex_lock(&pc_lock);
    int refusal = endpoint->peers[rank].refusal;
    pthread_mutex_unlock(&pc_lock);
    return refusal;
}

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

pc_node *pc_nodes;

pc_node *pc_node_open(const uint8_t *key, int rank, int size, double silence_timeout) {
    pc_node *node = calloc(1, sizeof *node + (size_t)size * sizeof(pc_peer));
    if (!node) return NULL;
    memcpy(node->key, key, sizeof node->key);
    node->rank = rank;
    node->size = size;
    node->silence_timeout = silence_timeout;
    node->beat = 1;
    pc_thread_install();
    pthread_mutex_lock(&pc_lock);
    node->next = pc_nodes;
    pc_nodes = node;
    pthread_mutex_unlock(&pc_lock);
    return node;
}

void pc_node_close(pc_node *node) {
    pthread_mutex_lock(&pc_lock);
    for (int rank = 0; rank < node->size; rank++)
        if (node->peers[rank].route) pc_send_frame(node, rank, PC_BYE, 0, NULL, 0);
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->node == node) pc_socket_close(s);
    for (pc_node **link = &pc_nodes; *link; link = &(*link)->next)
        if (*link == node) {
            *link = node->next;
            break;
        }
    free(node);
    pc_thread_retire();
}

void pc_node_start(pc_node *node, uint64_t job, double beat) {
    pthread_mutex_lock(&pc_lock);
    node->job = job;
    node->beat = beat;
    node->next_beat = 0;
    if (node->size > 1) pc_thread_wake(); /* it may be asleep for longer than a beat */
    pthread_mutex_unlock(&pc_lock);
}

void pc_node_locate(pc_node *node, int rank, enum pc_route route, const pc_address *address) {
    pthread_mutex_lock(&pc_lock);
    node->peers[rank].address[route] = *address;
    pthread_mutex_unlock(&pc_lock);
}

int pc_node_listen(pc_node *node, int fd) {
    pthread_mutex_lock(&pc_lock);
    int error = pc_socket_add(node, fd, PC_LISTENING) ? pc_thread_wake() : ENOMEM;
    pthread_mutex_unlock(&pc_lock);
    return error;
}

void pc_node_unlisten(pc_node *node, int fd) {
    pthread_mutex_lock(&pc_lock);
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->node == node && s->state == PC_LISTENING && s->fd == fd) pc_socket_close(s);
    pc_thread_wake();
    pthread_mutex_unlock(&pc_lock);
}

int pc_node_dial(pc_node *node, int rank, enum pc_route route, int purpose, uint64_t scope) {
    pthread_mutex_lock(&pc_lock);
    int error = pc_socket_dial(node, rank, route, purpose, scope);
    pthread_mutex_unlock(&pc_lock);
    return error;
}

int pc_node_take(pc_node *node, int *rank, int purpose, uint64_t scope, bool dialed) {
    int result = -EAGAIN;
    pthread_mutex_lock(&pc_lock);
    for (pc_socket *s = pc_sockets; s; s = s->next) {
        const pc_hello *hello = &s->handshake.proof.hello;
        if (s->node != node || s->state != PC_PARKED || s->dialed != dialed ||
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

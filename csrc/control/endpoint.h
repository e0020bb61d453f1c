/* A node is this process's place in one job: its listening sockets, the job's key and every
 * rank's address. One native thread serves all the nodes of a process. It opens and authenticates
 * every socket, keeps the control ones, and parks the rest for whoever asked for them. It never
 * calls Python or MPI, so a rank that holds the GIL still answers. */
#pragma once
#include <pthread.h>
#include <sys/socket.h>

#include "control/handshake.h"

typedef struct pc_node pc_node;

typedef struct {
    struct sockaddr_storage storage;
    socklen_t size;
} pc_address;

enum pc_route { PC_CONTROL_ROUTE, PC_DATA_ROUTE };

pc_node *pc_node_open(const uint8_t *key, int rank, int size, double silence_timeout);
void pc_node_close(pc_node *node); /* after its channels */

/* Control sockets are accepted from here on, and carry a heartbeat every `beat` seconds. */
void pc_node_start(pc_node *node, uint64_t job, double beat);
void pc_node_locate(pc_node *node, int rank, enum pc_route route, const pc_address *address);

int pc_node_listen(pc_node *node, int fd); /* owns fd; 0 or an errno */
void pc_node_unlisten(pc_node *node, int fd);

/* Begins a connection to `rank`. Its outcome is parked for pc_node_take, unless this returns an
 * errno. */
int pc_node_dial(pc_node *node, int rank, enum pc_route route, int purpose, uint64_t scope);

/* A parked, authenticated, non-blocking socket, now the caller's; -EAGAIN if there is none yet; or
 * the negated errno of a failed dial. A negative *rank takes any rank's, and is set to it. */
int pc_node_take(pc_node *node, int *rank, int purpose, uint64_t scope, bool dialed);

/* pthread_create, for a thread that takes no signals. */
int pc_spawn(pthread_t *id, void *(*body)(void *), void *argument);

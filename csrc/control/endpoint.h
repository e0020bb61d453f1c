/* An endpoint is this process's place in one job: its listening sockets, the job's key and every
 * rank's address. One native thread serves all the endpoints of a process. It opens and authenticates
 * every socket, keeps the control ones, and parks the rest for whoever asked for them. It never
 * calls Python or MPI, so a rank that holds the GIL still answers. */
#pragma once
#include <pthread.h>
#include <sys/socket.h>

#include "control/handshake.h"

typedef struct pc_endpoint pc_endpoint;

typedef struct {
    struct sockaddr_storage storage;
    socklen_t size;
} pc_address;

enum pc_route { PC_CONTROL_ROUTE, PC_DATA_ROUTE };

pc_endpoint *pc_endpoint_open(const uint8_t *key, int rank, int size, double silence_timeout);
void pc_endpoint_close(pc_endpoint *endpoint); /* after its monitors */

/* Control sockets are accepted from here on, and carry a heartbeat every `beat` seconds. */
void pc_endpoint_start(pc_endpoint *endpoint, uint64_t job, double beat);
void pc_endpoint_locate(pc_endpoint *endpoint, int rank, enum pc_route route, const pc_address *address);

int pc_endpoint_listen(pc_endpoint *endpoint, int fd); /* owns fd; 0 or an errno */
void pc_endpoint_unlisten(pc_endpoint *endpoint, int fd);

/* Begins a connection to `rank`. Its outcome is parked for pc_endpoint_take, unless this returns an
 * errno. */
int pc_endpoint_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope);

/* A parked, authenticated, non-blocking socket, now the caller's; -EAGAIN if there is none yet; or
 * the negated errno of a failed dial. A negative *rank takes any rank's, and is set to it. */
int pc_endpoint_take(pc_endpoint *endpoint, int *rank, int purpose, uint64_t scope, bool dialed);

/* pthread_create, for a thread that takes no signals. */
int pc_spawn(pthread_t *id, void *(*body)(void *), void *argument);

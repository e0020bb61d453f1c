/* An endpoint connects this process to one job. It holds the listening sockets, the job's key and every
 * rank's address. One native thread serves all the endpoints of a process: it opens, secures and authenticates
 * every socket, keeps the control sockets, and parks the rest until their users take them. It never
 * calls Python or MPI, so a rank that holds the GIL still answers.
 *
 * The control plane has these layers, and each uses only those listed before it:
 *
 *     handshake    authenticates a connection
 *     sockets      one socket's state machine, and its queues of frames
 *     peers        the other ranks of the job: heartbeats, and who is dead or cut off
 *     thread       the poll loop
 *     endpoint     the interface to all of those, for other threads
 *     beacon       keeps a connection to the job's first address
 *     monitor      one communicator's calls and first fault; gets events through handlers.h
 *     membership   what recovery needs after a fault
 *     wait         waits that end on a fault or a timeout
 *     survey       asks every rank what it is waiting for
 */
#pragma once
#include "base/connection.h"
#include "control/addresses.h"
#include "control/handlers.h"
#include "control/handshake.h"

/* Returns NULL if memory runs out. */
pc_endpoint *pc_endpoint_open(const uint8_t *key, int rank, int size, double silence_timeout, bool encrypts,
                              const pc_handlers *handlers);
void pc_endpoint_close(pc_endpoint *endpoint); /* close its monitors first */

/* From this call on, the job's control sockets are accepted, and carry heartbeats. */
void pc_endpoint_start(pc_endpoint *endpoint, uint64_t job, double heartbeat_seconds);

/* Sets one of a rank's two addresses. */
void pc_endpoint_locate(pc_endpoint *endpoint, int rank, enum pc_route route, const pc_address *address);

int pc_endpoint_listen(pc_endpoint *endpoint, int fd); /* takes `fd` over; returns 0 or an errno */
void pc_endpoint_unlisten(pc_endpoint *endpoint, int fd);

/* Starts a connection to `rank`. Unless this returns an errno, pc_endpoint_take gives the outcome. */
int pc_endpoint_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope);

/* Sets *connection to an authenticated connection, which the caller then owns, and returns 0. Or it returns EAGAIN if
 * there is none yet, or the error of a failed dial. A negative *rank matches any rank, and is set to it. */
int pc_endpoint_take(pc_endpoint *endpoint, int *rank, int purpose, uint64_t scope, bool dialed,
                     pc_connection *connection);

/* Why a process that has the key could not join as `rank`: one of connection.h's codes, or 0. */
int pc_endpoint_refusal(pc_endpoint *endpoint, int rank);

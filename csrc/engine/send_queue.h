/* Where `send` leaves what its transport cannot take at once. A progress thread, started with the first
 * such message, delivers it while the sender computes or waits elsewhere. */
#pragma once
#include "control/monitor.h"
#include "transports/transport.h"

typedef struct pc_send_queue pc_send_queue;

/* Without `threaded`, only calls of pc_send_queue_pump deliver. MPI's transport takes the GIL, so where
 * there is one, call all of these without it. */
pc_send_queue *pc_send_queue_open(pc_monitor *monitor, pc_transport **transports, bool threaded);
void pc_send_queue_close(pc_send_queue *q);

/* `data` is the caller's again on return. 0 or an errno. */
int pc_send_queue_post(pc_send_queue *q, int peer, const void *data, size_t size);

/* The messages that are waiting. With none, the progress thread is asleep and a post will not wait for it. */
size_t pc_send_queue_pending(pc_send_queue *q);

/* Moves what it can. Returns a peer that still has a message to get, else -1. */
int pc_send_queue_pump(pc_send_queue *q);

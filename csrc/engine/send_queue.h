/* The send queue holds the messages that a transport cannot take at once. A progress thread, started with
 * the first such message, delivers them while the sender computes or waits elsewhere. */
#pragma once
#include "control/monitor.h"
#include "transports/transport.h"

typedef struct pc_send_queue pc_send_queue;

/* Without `threaded`, only calls of pc_send_queue_pump deliver. MPI's transport takes the GIL, so where
 * there is one, call all of these without it. */
pc_send_queue *pc_send_queue_open(pc_monitor *monitor, pc_transport **transports, bool threaded);
void pc_send_queue_close(pc_send_queue *queue);

/* Sends or queues a message, so the caller may reuse `data` on return. Returns 0 or an errno. */
int pc_send_queue_post(pc_send_queue *queue, int peer, const void *data, size_t size);

/* Counts the queued messages. With none, the progress thread is asleep and a send will not wait for it. */
size_t pc_send_queue_pending(pc_send_queue *queue);

/* Makes what progress it can without blocking. Returns a peer that has yet to get a message, or else -1. */
int pc_send_queue_pump(pc_send_queue *queue);

/* Where `send` leaves what its link cannot take at once. A courier thread, started with the first
 * such message, delivers it while the sender computes or waits elsewhere. */
#pragma once
#include "control/monitor.h"
#include "transports/transport.h"

typedef struct pc_outbox pc_outbox;

/* Without `threaded`, only calls of pc_outbox_pump deliver. MPI's link takes the GIL, so where
 * there is one, call all of these without it. */
pc_outbox *pc_outbox_open(pc_channel *channel, pc_link **links, bool threaded);
void pc_outbox_close(pc_outbox *box);

/* `data` is the caller's again on return. 0 or an errno. */
int pc_outbox_post(pc_outbox *box, int peer, const void *data, size_t size);

/* The messages that are waiting. With none, the courier is asleep and a post will not wait for it. */
size_t pc_outbox_backlog(pc_outbox *box);

/* Moves what it can. Returns a peer that still has a message to get, else -1. */
int pc_outbox_pump(pc_outbox *box);

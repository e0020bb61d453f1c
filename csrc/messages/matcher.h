/* The matcher pairs one communicator's point-to-point messages with their receives, and moves them.
 *
 * Any thread may call these functions. A thread that waits moves every transfer on, and a progress thread
 * does so while none waits. None of them calls Python, except through a waiter or through MPI. */
#pragma once
#include "control/wait.h"
#include "messages/transfer.h"
#include "transports/transport.h"

/* `fits` says whether a message's body can go straight into a receive's `data`, given their descriptions. */
pc_matcher *pc_matcher_open(pc_monitor *monitor, pc_transport *const *transports,
                            bool (*fits)(const void *message, const void *receive));
void pc_matcher_close(pc_matcher *matcher);

/* Starts a transfer. If it has an `owner` and is not over at once, it is kept, and this returns true: the
 * progress thread sees to it, and once it has ended, pc_matcher_collect returns the owner. */
bool pc_matcher_post(pc_matcher *matcher, pc_transfer *t, void *owner);
void *pc_matcher_collect(pc_matcher *matcher); /* NULL if no kept transfer has ended */

/* Sends a message, and copies what cannot leave soon, so that `t` and its data are free on return. */
void pc_matcher_send(pc_matcher *matcher, const pc_waiter *w, pc_transfer *t);

/* Withdraws a receive. Returns false if it has matched. */
bool pc_matcher_cancel(pc_matcher *matcher, pc_transfer *t);

/* Puts a copy of a received message back at the front of the line. */
void pc_matcher_put_back(pc_matcher *matcher, pc_transfer *t);

/* Waits for at most `seconds` until `t` is over or, with `or_any_kept`, there is something to collect.
 * Nonzero means that the waiter has given up, as in pc_sleep. A probe and `or_any_kept` also give up once the
 * communicator is closing. */
int pc_matcher_wait(pc_matcher *matcher, pc_waiter *w, pc_transfer *t, bool or_any_kept, double seconds);

/* Makes what progress it can without blocking. Returns a peer that has yet to get a message, or else -1. */
int pc_matcher_flush(pc_matcher *matcher);

/* Ends every transfer, once the communicator has failed. */
void pc_matcher_abort(pc_matcher *matcher);

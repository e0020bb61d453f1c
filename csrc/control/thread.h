/* The control thread: one poll loop for the sockets and heartbeats of all the endpoints of a process. */
#pragma once
#include "control/peers.h"

extern pc_endpoint *pc_endpoints; /* all those of the process, newest first */

/* Adds an endpoint to those that the thread serves. Call it without pc_lock. */
void pc_thread_add(pc_endpoint *endpoint);

/* Removes an endpoint, and stops the thread if it was the last. Needs pc_lock, and releases it. */
void pc_thread_remove_and_unlock(pc_endpoint *endpoint);

/* Starts the thread, or ends its poll if it is running. Needs pc_lock. Returns 0 or an errno. */
int pc_thread_start_or_wake(void);

/* Waits for a message from any peer. No rank is awaited in particular, so none is blamed, and the
 * waiter's timeout and report do not apply. */
#pragma once
#include "control/wait.h"
#include "transports/transport.h"

enum { PC_NO_MESSAGE = -1, PC_GAVE_UP = -2 };

/* Returns the first peer, counting from `first`, whose next message has begun to arrive; PC_NO_MESSAGE if
 * there is none after `seconds`; or PC_GAVE_UP if the monitor has failed or `idle` said to stop. */
int pc_probe_wait(pc_transport **transports, pc_waiter *w, int first, double seconds);

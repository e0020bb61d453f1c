/* Waiting for a letter from any peer. No rank is awaited in particular, so none is blamed, and the
 * waiter's timeout and report do not apply. */
#pragma once
#include "engine/wait.h"
#include "transports/transport.h"

enum { PC_NO_LETTER = -1, PC_GAVE_UP = -2 };

/* The first peer, counting from `first`, whose next letter has begun to arrive. PC_NO_LETTER if
 * there is none after `seconds`; PC_GAVE_UP if the channel has failed or `idle` said to stop. */
int pc_inbox_wait(pc_link **links, pc_waiter *w, int first, double seconds);

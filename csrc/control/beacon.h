/* A beacon keeps one connection to a job's first address, and sends a message to each process that comes to listen
 * there. It needs nothing of Python, so a member that holds the GIL still says that its job is running. */
#pragma once
#include "control/endpoint.h"

/* Returns once `stop` is readable. It resolves `host` anew for each dial, which may block, so it needs a thread of
 * its own. The endpoint must have no other user, and a rank for each address and port that is to be tried. */
void pc_beacon_run(pc_endpoint *endpoint, const char *host, const uint16_t *ports, int port_count, uint64_t scope,
                   const char *message, size_t size, int stop);

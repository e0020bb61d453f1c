/* The shared-memory transport: one FIFO of bytes for each ordered pair of ranks and channel. More than 8 ranks
 * get inboxes instead, which take memory in proportion to the ranks. */
#pragma once
#include <stddef.h>

#include "transports/transport.h"

/* The bytes of shared memory that a host's ranks need. */
size_t pc_fifos_size(int local_size);

/* `memory` starts as zeros. local_ranks[peer] is a peer's number on this host. */
pc_transport *pc_fifos_open(char *memory, int local_rank, int local_size, const int *local_ranks, int size);

/* Messages through shared memory: one ring of bytes for each ordered pair of ranks and lane. */
#pragma once
#include <stddef.h>

#include "transports/transport.h"

size_t pc_rings_size(int local_size);

/* `memory` starts as zeros. local_ranks[peer] is a peer's number on this host. */
pc_link *pc_rings_open(char *memory, int local_rank, int local_size, const int *local_ranks, int size);

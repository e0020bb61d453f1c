/* The shared-memory transport for many ranks: one inbox for each rank and channel, which all the others write to. */
#pragma once
#include <stddef.h>

#include "transports/transport.h"

/* As pc_fifos_size and pc_fifos_open. */
size_t pc_inboxes_size(int local_size);
pc_transport *pc_inboxes_open(char *memory, int local_rank, int local_size, const int *local_ranks, int size);

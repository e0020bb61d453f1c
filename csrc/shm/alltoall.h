/* All-to-all through the slots. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

/* A piece is published before the piece that replaces it is fetched. So the block from a rank may be received
 * exactly where the block for that rank lies. */
int pc_shm_alltoall(pc_slots *slots, pc_waiter *w, const pc_task *task);

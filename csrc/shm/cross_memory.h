/* Long broadcasts, scatters, gathers and alltoalls in one copy, straight between the ranks' own arrays. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

/* Returns as pc_shm_collective does; or PC_DECLINED on every rank if the system refused any rank's copy, or
 * any rank's arrays do not allow it. After a failure a peer may be in the middle of a copy to `out`, so that
 * memory must never be freed. */
int pc_shm_cross_memory(pc_slots *slots, pc_waiter *w, const pc_task *task);

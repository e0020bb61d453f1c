/* Large broadcasts, scatters and gathers in one copy, straight between the ranks' own arrays, by
 * Linux's process_vm_readv and process_vm_writev. The slots carries only addresses. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

/* As pc_shm_collective; or PC_DECLINED on every rank if the system refused any rank's copy.
 * After a failure a peer may be in the middle of a copy to `out`, so its memory must never be freed. */
int pc_copy_across(pc_slots *b, pc_waiter *w, const pc_task *task);

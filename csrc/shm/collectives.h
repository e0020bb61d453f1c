/* Whole collectives on the slots, for ranks that all share one host. Large data goes through the
 * slots a piece at a time, so that both copies hit the cache. Every reduction is a left fold in
 * rank order. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

/* 0, or -1 when the monitor has failed or the wait was interrupted. */
int pc_shm_collective(pc_slots *b, pc_waiter *w, const pc_task *task);

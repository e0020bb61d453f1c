/* Allreduce, reduce and scan in one step. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

int pc_shm_one_shot(pc_slots *slots, pc_waiter *w, const pc_task *task);

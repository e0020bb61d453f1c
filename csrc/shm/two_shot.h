/* Allreduce and reduce in two steps, with the work shared among the ranks. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

int pc_shm_two_shot(pc_slots *slots, pc_waiter *w, const pc_task *task);

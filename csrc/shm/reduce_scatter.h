/* Reduce-scatter through the slots. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

int pc_shm_reduce_scatter(pc_slots *slots, pc_waiter *w, const pc_task *task);

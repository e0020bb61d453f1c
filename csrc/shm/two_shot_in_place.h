/* Allreduce on exactly two ranks. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

int pc_shm_two_shot_in_place(pc_slots *slots, pc_waiter *w, const pc_task *task);

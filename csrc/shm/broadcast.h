/* Broadcast and scatter through the slots. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

int pc_shm_broadcast(pc_slots *slots, pc_waiter *w, const pc_task *task);
int pc_shm_scatter(pc_slots *slots, pc_waiter *w, const pc_task *task);

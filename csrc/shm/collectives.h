/* Collectives through shared memory, for ranks that all share one host.
 *
 * Each family of algorithms has a file in this folder, and collectives.c chooses among them. Long data
 * goes through the slots a piece at a time, so that the copies in and out both hit the cache. Every
 * reduction combines its operands from left to right in rank order, so all algorithms give the same bits.
 *
 * Each file gives its cost for p ranks and n bytes in all: α is one wait for other ranks, β is the time
 * to copy a byte, and γ is the time to reduce one. Long data takes a wait for each piece, but those
 * overlap with the work on other pieces. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

/* Returns 0, or -1 when the monitor has failed or the wait was interrupted. So does each algorithm. */
int pc_shm_collective(pc_slots *slots, pc_waiter *w, const pc_task *task);

/* Regions hold the arrays of comm.empty. Every rank maps a whole region and uses its own part, so
 * a reduction can read and write the other ranks' arrays where they lie. */
#pragma once
#include "engine/task.h"
#include "shm/slots.h"

/* Ranks must first tell each other where their arrays lie, which takes as long as staging 2 KiB. From
 * this size on, private arrays hardly notice. */
#define PC_REGION_BYTES ((size_t)128 << 10)

typedef struct pc_region {
    uint64_t id; /* the same in every process that maps it; 0 after a failed call */
    char *memory;
    size_t size;
    struct pc_region *next, **link;
} pc_region;

/* The process has one list of them, for all of its communicators. */
void pc_region_add(pc_region *region);
void pc_region_remove(pc_region *region);

/* Allreduce, reduce or reduce_scatter, as pc_shortcut; or PC_DECLINED on every rank, unless all
 * inputs lie in one region, and so do the outputs that other ranks would have to write. */
int pc_fold_regions(pc_board *b, pc_waiter *w, const pc_task *task);

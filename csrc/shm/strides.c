#include "shm/strides.h"

#include "base/copying.h"
#include "base/platform.h"

/* Where `run` is a constant, the copies become plain moves. */
static inline void copy_row(char *flat, char *base, ptrdiff_t step, size_t run, size_t count, bool packing) {
    for (; count--; flat += run, base += step) pc_copy(packing ? flat : base, packing ? base : flat, run);
}

void pc_copy_runs(char *flat, char *base, const pc_strides *strides, size_t start, size_t size, bool packing) {
    size_t index[PC_MOST_AXES] = {0}, run = strides->run, skipped = start % run, runs = start / run;
    for (int axis = 0; axis < strides->axes; runs /= strides->counts[axis++]) {
        index[axis] = runs % strides->counts[axis];
        base += (ptrdiff_t)index[axis] * strides->steps[axis];
    }
    for (const char *end = flat + size; flat < end; skipped = 0) {
        size_t left = (size_t)(end - flat), count = pc_min(left / run, strides->counts[0] - index[0]);
        size_t part = skipped || !count ? pc_min(run - skipped, left) : run;
        if (part < run) count = 1;
        if (part == 4) copy_row(flat, base + skipped, strides->steps[0], 4, count, packing);
        else if (part == 8) copy_row(flat, base + skipped, strides->steps[0], 8, count, packing);
        else if (part == 16) copy_row(flat, base + skipped, strides->steps[0], 16, count, packing);
        else copy_row(flat, base + skipped, strides->steps[0], part, count, packing);
        flat += count * part;
        index[0] += count - 1;
        base += (ptrdiff_t)(count - 1) * strides->steps[0];
        for (int axis = 0; axis < strides->axes; index[axis++] = 0) {
            base += strides->steps[axis];
            if (++index[axis] < strides->counts[axis]) break;
            base -= (ptrdiff_t)strides->counts[axis] * strides->steps[axis];
        }
    }
}

#include "shm/windows.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHUNK ((size_t)4 << 10) /* stays in the first-level cache from the fold to the copies */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pc_window *windows;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
static void guard_forks(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

void pc_window_add(pc_window *window) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    take_lock();
    if ((window->next = windows)) windows->link = &window->next;
    *(window->link = &windows) = window;
    drop_lock();
}

void pc_window_remove(pc_window *window) {
    take_lock();
    if ((*window->link = window->next)) window->next->link = window->link;
    drop_lock();
}

typedef struct {
    uint64_t window; /* 0 for private memory */
    size_t offset;
} place;

typedef struct {
    place in, out;
} places;

static pc_window *find(const char *data) {
    pc_window *r = windows;
    while (r && (uintptr_t)data - (uintptr_t)r->memory >= r->size) r = r->next;
    return r;
}

static place locate(const char *data) {
    take_lock();
    const pc_window *r = find(data);
    place found = r ? (place){r->id, (size_t)(data - r->memory)} : (place){0, 0};
    drop_lock();
    return found;
}

static const places *places_of(pc_slots *b, uint64_t step, int rank) {
    return (const places *)pc_slot_data(pc_slot_of(b, step, rank), sizeof(places));
}

/* Folds the bytes from `start` to `end` of all ranks' inputs, and delivers them. */
static int fold_range(pc_slots *b, pc_waiter *w, const pc_task *task, uint64_t step, size_t start, size_t end) {
    const places *ours = places_of(b, step, b->rank);
    char *inputs = (char *)task->blocks->in - ours->in.offset;
    char *home = task->collective == PC_REDUCE_SCATTER ? task->blocks[b->rank].out
                 : task->collective == PC_REDUCE       ? inputs + places_of(b, step, task->root)->out.offset + start
                                                       : task->blocks->out + start;
    for (size_t at = start; at < end; at += CHUNK, home += CHUNK) {
        size_t size = pc_min(end - at, CHUNK);
        if (pc_monitor_failed(w->monitor)) return -1; /* the others may have gone on without us */
        const char *sum = inputs + places_of(b, step, 0)->in.offset + at;
        for (int rank = 1; rank < b->size; rank++) {
            char *into = rank == b->size - 1 ? home : b->spare;
            pc_reduce(task->fields, into, sum, inputs + places_of(b, step, rank)->in.offset + at, at, size);
            sum = into;
        }
        for (int rank = 0; task->collective == PC_ALLREDUCE && rank < b->size; rank++)
            if (rank != b->rank) pc_copy(home - ours->out.offset + places_of(b, step, rank)->out.offset, home, size);
    }
    return 0;
}

static int agree_and_fold(pc_slots *b, pc_waiter *w, const pc_task *task) {
    uint64_t step = b->finished;
    places *ours = (places *)pc_slots_claim(b, w, step, sizeof *ours);
    if (!ours) return -1;
    *ours = (places){locate(task->blocks->in), locate(task->blocks->out)};
    pc_slots_publish(b, w, step, sizeof *ours);
    bool usable = ours->in.window != 0;
    for (int rank = 0; rank < b->size; rank++) {
        const places *theirs = (const places *)pc_slots_read(b, w, step, rank, sizeof *ours);
        if (!theirs) return -1;
        usable &= theirs->in.window == ours->in.window;
        if (task->collective == PC_ALLREDUCE) usable &= ours->out.window && theirs->out.window == ours->out.window;
        if (task->collective == PC_REDUCE && rank == task->root) usable &= theirs->out.window == ours->in.window;
    }
    if (!usable) {
        pc_slots_finish(b, step);
        return PC_DECLINED;
    }

    const pc_block *own = &task->blocks[task->collective == PC_REDUCE_SCATTER ? b->rank : 0];
    size_t start = own->offset, end = start + own->size, others = (size_t)b->size - 1;
    if (task->collective != PC_REDUCE_SCATTER) {
        size_t share = pc_round_up((end + others) / (size_t)b->size, PC_LINE);
        start = pc_min(share * (size_t)b->rank, end);
        end = pc_min(start + share, end);
    }
    if (fold_range(b, w, task, step, start, end)) return -1;
    size_t moved = (end - start) * others * (task->collective == PC_ALLREDUCE ? 2 : 1);
    w->bytes_sent += moved;
    w->bytes_received += moved;
    pc_slots_finish(b, step);
    return pc_slots_conclude(b, w, true);
}

/* A rank that was stopped may wake, and write its share, when the others have long gone on. So `out`
 * moves to private pages at the same address, and its window is not offered again. */
static void put_out_of_reach(const pc_block *block) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    char *start = block->out - (uintptr_t)block->out % page;
    size_t size = pc_round_up((size_t)(block->out - start) + block->size, page), stride = 1 << 20;
    char *copy = malloc(stride);
    take_lock();
    pc_window *r = find(block->out);
    if (r) r->id = 0;
    for (size_t at = 0; r && copy && at < size; at += stride) {
        size_t part = pc_min(size - at, stride);
        memcpy(copy, start + at, part);
        if (mmap(start + at, part, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) break;
        memcpy(start + at, copy, part);
    }
    drop_lock();
    free(copy);
}

int pc_reduce_windows(pc_slots *b, pc_waiter *w, const pc_task *task) {
    int status = agree_and_fold(b, w, task);
    if (status >= 0) return status;
    atomic_store(&b->columns[b->rank].withdrawn, true);
    if (task->collective != PC_REDUCE_SCATTER) put_out_of_reach(task->blocks);
    return status;
}

/* Reduction in shared windows: each rank reduces its share of all the ranks' inputs where they are, and
 * writes the result straight to the outputs. The slots carry only the arrays' locations.
 *
 * The last wait keeps each array unchanged until all ranks are done with it.
 *
 *     reduce, reduce_scatter   2α + (p-1)/p · nγ
 *     allreduce                2α + (p-1)/p · n(β + γ)
 */
#include "shm/windows.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHUNK ((size_t)4 << 10) /* stays in the first-level cache between the reduction and the copies */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pc_window *windows;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
static void install_fork_handlers(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

void pc_window_add(pc_window *window) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handlers);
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
} location;

typedef struct {
    location in, out;
} locations;

static pc_window *find(const char *data) {
    pc_window *window = windows;
    while (window && (uintptr_t)data - (uintptr_t)window->memory >= window->size) window = window->next;
    return window;
}

static location locate(const char *data) {
    take_lock();
    const pc_window *window = find(data);
    location found = window ? (location){window->id, (size_t)(data - window->memory)} : (location){0, 0};
    drop_lock();
    return found;
}

static const locations *locations_of(pc_slots *slots, uint64_t step, int rank) {
    return (const locations *)pc_slot_data(pc_slot_of(slots, step, rank), sizeof(locations));
}

/* Reduces the bytes from `start` to `end` of all ranks' inputs, and writes them to the outputs. */
static int reduce_range(pc_slots *slots, pc_waiter *w, const pc_task *task, uint64_t step, size_t start, size_t end) {
    const locations *ours = locations_of(slots, step, slots->rank);
    char *inputs = (char *)task->blocks->in - ours->in.offset - task->blocks->offset;
    char *result;
    if (task->collective == PC_REDUCE_SCATTER) result = task->blocks[slots->rank].out;
    else if (task->collective == PC_REDUCE) result = inputs + locations_of(slots, step, task->root)->out.offset + start;
    else result = task->blocks->out + start;
    for (size_t at = start; at < end; at += CHUNK, result += CHUNK) {
        size_t size = pc_min(end - at, CHUNK);
        if (pc_monitor_failed(w->monitor)) return -1; /* the others may have moved on without us */
        const char *partial = inputs + locations_of(slots, step, 0)->in.offset + at;
        for (int rank = 1; rank < slots->size; rank++) {
            char *into = rank == slots->size - 1 ? result : slots->scratch;
            const char *next = inputs + locations_of(slots, step, rank)->in.offset + at;
            pc_reduce(task->fields, into, partial, next, at, size);
            partial = into;
        }
        for (int rank = 0; task->collective == PC_ALLREDUCE && rank < slots->size; rank++)
            if (rank != slots->rank)
                pc_copy(result - ours->out.offset + locations_of(slots, step, rank)->out.offset, result, size);
    }
    return 0;
}

/* Tells the others where `block` is. Returns 0 if the task can use every rank's where it lies. */
static int exchange_locations(pc_slots *slots, pc_waiter *w, const pc_task *task, const pc_block *block) {
    uint64_t step = slots->finished;
    locations *ours = (locations *)pc_slots_claim(slots, w, step, sizeof *ours);
    if (!ours) return -1;
    *ours = (locations){locate(block->in), locate(block->out)};
    pc_slots_publish(slots, w, step, sizeof *ours);
    bool usable = ours->in.window != 0;
    for (int rank = 0; rank < slots->size; rank++) {
        const locations *theirs = (const locations *)pc_slots_read(slots, w, step, rank, sizeof *ours);
        if (!theirs) return -1;
        usable &= theirs->in.window == ours->in.window;
        if (task->collective == PC_ALLREDUCE) usable &= ours->out.window && theirs->out.window == ours->out.window;
        if (task->collective == PC_REDUCE && rank == task->root) usable &= theirs->out.window == ours->in.window;
    }
    if (usable) return 0;
    pc_slots_finish(slots, step);
    return PC_DECLINED;
}

static int publish_and_reduce(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    uint64_t step = slots->finished;
    int status = exchange_locations(slots, w, task, task->blocks);
    if (status) return status;

    const pc_block *own = &task->blocks[task->collective == PC_REDUCE_SCATTER ? slots->rank : 0];
    size_t start = own->offset, end = start + own->size, others = (size_t)slots->size - 1;
    if (task->collective != PC_REDUCE_SCATTER) {
        size_t share = pc_round_up((end + others) / (size_t)slots->size, PC_LINE);
        start = pc_min(share * (size_t)slots->rank, end);
        end = pc_min(start + share, end);
    }
    if (reduce_range(slots, w, task, step, start, end)) return -1;
    size_t moved = (end - start) * others * (task->collective == PC_ALLREDUCE ? 2 : 1);
    pc_count_bytes(&w->bytes_sent, moved);
    pc_count_bytes(&w->bytes_received, moved);
    pc_slots_finish(slots, step);
    return pc_slots_confirm(slots, w, true);
}

static int publish_and_gather(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    uint64_t step = slots->finished;
    const pc_block *own = &task->blocks[slots->rank];
    int status = exchange_locations(slots, w, task, own);
    if (status) return status;
    const char *window = own->in - locations_of(slots, step, slots->rank)->in.offset;
    for (int distance = 1; distance < slots->size; distance++) {
        int rank = (slots->rank + distance) % slots->size;
        const pc_block *block = &task->blocks[rank];
        if (block->size) pc_copy(block->out, window + locations_of(slots, step, rank)->in.offset, block->size);
        pc_count_bytes(&w->bytes_received, block->size);
    }
    pc_count_bytes(&w->bytes_sent, own->size);
    pc_slots_finish(slots, step);
    return pc_slots_confirm(slots, w, true);
}

int pc_shm_allgather_windows(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    int status = publish_and_gather(slots, w, task);
    if (status < 0) atomic_store(&slots->ranks[slots->rank].aborted, true);
    return status;
}

/* A rank that was stopped may wake, and write its share, long after the others have moved on. So `out`
 * moves to private pages at the same address, and its window is not used in this way again. */
static void make_private(const pc_block *block) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    char *start = block->out - (uintptr_t)block->out % page;
    size_t size = pc_round_up((size_t)(block->out - start) + block->size, page), stride = 1 << 20;
    char *copy = malloc(stride);
    take_lock();
    pc_window *window = find(block->out);
    if (window) window->id = 0;
    for (size_t at = 0; window && copy && at < size; at += stride) {
        size_t part = pc_min(size - at, stride);
        memcpy(copy, start + at, part);
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap(start + at, part, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) break;
        memcpy(start + at, copy, part);
    }
    drop_lock();
    free(copy);
}

int pc_shm_reduce_windows(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    int status = publish_and_reduce(slots, w, task);
    if (status >= 0) return status;
    atomic_store(&slots->ranks[slots->rank].aborted, true);
    if (task->collective != PC_REDUCE_SCATTER) make_private(task->blocks);
    return status;
}

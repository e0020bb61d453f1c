#include "engine/worker.h"

#include <errno.h>
#include <stdlib.h>

#include "base/spawn.h"

struct pc_worker {
    pc_waiter *waiter;
    pc_executor *executor;
    pc_slots *slots;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t handed, finished;
    pc_request *first, *last;
    bool closing;
};

static int perform(pc_worker *r, const pc_plan *plan, const pc_task *task) {
    return plan ? pc_execute(r->executor, r->waiter, plan, task) : pc_shm_collective(r->slots, r->waiter, task);
}

static enum pc_outcome run_request(pc_worker *r, pc_request *e) {
    char nothing = 0;
    pc_block block = {&nothing, &nothing, 0, 0};
    pc_task barrier = {PC_ALLREDUCE, 0, &block, NULL};
    pc_waiter *w = r->waiter;
    if (pc_monitor_failed(w->monitor)) return PC_ABANDONED;
    pc_wait_for_call(w, &e->signature);
    w->idle = NULL;
    w->in_background = true;
    if ((e->synchronizes && perform(r, e->barrier_plan, &barrier)) || perform(r, e->plan, &e->task))
        return PC_ABANDONED;
    if (e->divide) e->divide(e->result->out, e->result->out, &e->divisor, e->result->size >> e->task.fields->shift);
    pc_monitor_complete(w->monitor);
    return PC_COMPLETED;
}

static void *serve(void *argument) {
    pc_worker *r = argument;
    pthread_mutex_lock(&r->lock);
    while (!r->closing) {
        pc_request *request = r->first;
        if (!request) {
            pthread_cond_wait(&r->handed, &r->lock);
            continue;
        }
        pthread_mutex_unlock(&r->lock);
        enum pc_outcome outcome = run_request(r, request);
        pthread_mutex_lock(&r->lock);
        r->first = request->next;
        request->outcome = outcome;
        pthread_cond_signal(&r->finished);
    }
    pthread_mutex_unlock(&r->lock);
    return NULL;
}

static void destroy(pc_worker *r) {
    pthread_cond_destroy(&r->handed);
    pthread_cond_destroy(&r->finished);
    pthread_mutex_destroy(&r->lock);
    free(r);
}

pc_worker *pc_worker_open(pc_waiter *waiter, pc_executor *executor, pc_slots *slots) {
    pc_worker *r = malloc(sizeof *r);
    if (!r) return NULL;
    *r = (pc_worker){.waiter = waiter, .executor = executor, .slots = slots};
    pthread_mutex_init(&r->lock, NULL);
    pthread_cond_init(&r->handed, NULL);
    pthread_cond_init(&r->finished, NULL);
    int error = pc_spawn(&r->thread, serve, r);
    if (!error) return r;
    destroy(r);
    errno = error;
    return NULL;
}

void pc_worker_close(pc_worker *r) {
    pthread_mutex_lock(&r->lock);
    r->closing = true;
    pthread_cond_signal(&r->handed);
    pthread_mutex_unlock(&r->lock);
    pthread_join(r->thread, NULL);
    destroy(r);
}

void pc_worker_hand(pc_worker *r, pc_request *request) {
    request->next = NULL;
    request->outcome = PC_PENDING;
    pthread_mutex_lock(&r->lock);
    *(r->first ? &r->last->next : &r->first) = request;
    r->last = request;
    pthread_mutex_unlock(&r->lock);
    pthread_cond_signal(&r->handed);
}

enum pc_outcome pc_worker_await(pc_worker *r, pc_request *request, double seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    long long nanoseconds = deadline.tv_nsec + (long long)(seconds * 1e9);
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    pthread_mutex_lock(&r->lock);
    if (request->outcome == PC_PENDING) pthread_cond_timedwait(&r->finished, &r->lock, &deadline);
    enum pc_outcome outcome = request->outcome;
    pthread_mutex_unlock(&r->lock);
    return outcome;
}

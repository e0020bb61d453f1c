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
    pthread_cond_t queued, finished;
    pc_request *first, *last;
    bool closing;
};

static int perform(pc_worker *worker, const pc_plan *plan, const pc_task *task) {
    if (plan) return pc_execute(worker->executor, worker->waiter, plan, task);
    return pc_shm_collective(worker->slots, worker->waiter, task);
}

static enum pc_outcome run_request(pc_worker *worker, pc_request *request) {
    char nothing = 0;
    pc_block block = {&nothing, &nothing, 0, 0};
    pc_task barrier = {.collective = PC_ALLREDUCE, .blocks = &block};
    pc_waiter *w = worker->waiter;
    if (pc_monitor_failed(w->monitor)) return PC_ABANDONED;
    pc_wait_for_call(w, &request->signature);
    request->call = w->call;
    w->idle = NULL;
    w->in_background = true;
    if (request->synchronizes && perform(worker, request->barrier_plan, &barrier)) return PC_ABANDONED;
    if (perform(worker, request->plan, &request->task)) return PC_ABANDONED;
    const pc_block *result = request->result;
    if (request->divide)
        request->divide(result->out, result->out, &request->divisor, result->size >> request->task.fields->shift);
    pc_monitor_complete(w->monitor);
    return PC_COMPLETED;
}

static void *serve(void *argument) {
    pc_worker *worker = argument;
    pthread_mutex_lock(&worker->lock);
    while (!worker->closing) {
        pc_request *request = worker->first;
        if (!request) {
            pthread_cond_wait(&worker->queued, &worker->lock);
            continue;
        }
        pthread_mutex_unlock(&worker->lock);
        request->started = pc_now();
        enum pc_outcome outcome = run_request(worker, request);
        request->ended = pc_now();
        request->waited = worker->waiter->call_waited;
        pthread_mutex_lock(&worker->lock);
        worker->first = request->next;
        request->outcome = outcome;
        pthread_cond_signal(&worker->finished);
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

static void destroy(pc_worker *worker) {
    pthread_cond_destroy(&worker->queued);
    pthread_cond_destroy(&worker->finished);
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}

pc_worker *pc_worker_open(pc_waiter *waiter, pc_executor *executor, pc_slots *slots) {
    pc_worker *worker = malloc(sizeof *worker);
    if (!worker) return NULL;
    *worker = (pc_worker){.waiter = waiter, .executor = executor, .slots = slots};
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->queued, NULL);
    pthread_cond_init(&worker->finished, NULL);
    int error = pc_spawn(&worker->thread, serve, worker);
    if (!error) return worker;
    destroy(worker);
    errno = error;
    return NULL;
}

void pc_worker_close(pc_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    worker->closing = true;
    pthread_cond_signal(&worker->queued);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
    destroy(worker);
}

void pc_worker_hand(pc_worker *worker, pc_request *request) {
    request->next = NULL;
    request->outcome = PC_PENDING;
    pthread_mutex_lock(&worker->lock);
    *(worker->first ? &worker->last->next : &worker->first) = request;
    worker->last = request;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->queued);
}

enum pc_outcome pc_worker_await(pc_worker *worker, pc_request *request, double seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    long long nanoseconds = deadline.tv_nsec + (long long)(seconds * 1e9);
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    pthread_mutex_lock(&worker->lock);
    if (request->outcome == PC_PENDING) pthread_cond_timedwait(&worker->finished, &worker->lock, &deadline);
    enum pc_outcome outcome = request->outcome;
    pthread_mutex_unlock(&worker->lock);
    return outcome;
}

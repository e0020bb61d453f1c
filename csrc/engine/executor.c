#include "engine/executor.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/copying.h"
#include "engine/team.h"

enum { MOST_POLLED = 64, BULK_BYTES = 128 << 10 };
#define DIAGNOSIS_SECONDS 3 /* for the control plane to find why a connection broke */

void *pc_arena_reserve(pc_arena *arena, size_t size) {
    if (size < arena->capacity) return arena->data;
    free(arena->data);
    arena->capacity = pc_round_up(size + 1, 4096);
    arena->data = aligned_alloc(4096, arena->capacity);
    if (!arena->data) arena->capacity = 0;
    return arena->data;
}

void pc_report_broken(pc_monitor *monitor, pc_transport *transport, const pc_message *m, uint64_t call,
                      double since) {
    bool tampered = !transport->describe && m->error == EBADMSG;
    if (!tampered && pc_now() - since < DIAGNOSIS_SECONDS) return;
    bool unreachable = !transport->describe && m->error != EMFILE && m->error != ENFILE && m->error != ENOMEM;
    if (unreachable) return pc_monitor_fail(monitor, PC_DISCONNECTED, m->peer, call, pc_strerror(m->error));
    char reason[PC_ERROR_BYTES], text[PC_ERROR_BYTES + 64];
    if (transport->describe) transport->describe(transport, m->error, reason);
    snprintf(text, sizeof text, "its connection with rank %d broke: %s", monitor->rank,
             transport->describe ? reason : strerror(m->error));
    pc_monitor_fail(monitor, PC_FAILED, m->peer, call, text);
}

static int sleep_on(pc_transport **transports, pc_waiter *w, const pc_message *messages, int count) {
    int peers[MOST_POLLED], peer_count = 0, fd_count = 0;
    struct pollfd fds[MOST_POLLED];
    for (const pc_message *m = messages; m < messages + count && peer_count < MOST_POLLED; m++) {
        if (m->moved == m->total) continue;
        pc_transport *transport = transports[m->peer];
        int fd = transport->descriptor && !m->error ? transport->descriptor(transport, m) : -1;
        if (fd >= 0) fds[fd_count++] = (struct pollfd){fd, m->sending ? POLLOUT : POLLIN, 0};
        if (transport->doorbells) w->doorbell = &transport->doorbells[m->channel];
        peers[peer_count++] = m->peer;
        if (m->error) pc_report_broken(w->monitor, transport, m, w->call, w->since);
    }
    return pc_sleep(w, peers, peer_count, fds, fd_count);
}

int pc_abandon(pc_transport **transports, pc_message *messages, int count) {
    for (pc_message *m = messages; m < messages + count; m++)
        if (m->moved < m->total && transports[m->peer]->abandon) transports[m->peer]->abandon(transports[m->peer], m);
    return -1;
}

int pc_exchange(pc_transport **transports, pc_waiter *w, pc_message *messages, int count, int awaited) {
    bool sleeps_early = false;
    int pending = 0;
    for (pc_message *m = messages; m < messages + awaited; m++) {
        pending += m->moved < m->total;
        pc_member *member = &w->monitor->members[m->peer];
        if (!member->uncounted) pc_count_bytes(m->sending ? &w->bytes_sent : &w->bytes_received, m->total);
        if (m->channel == PC_COLLECTIVE_CHANNEL) atomic_store_explicit(&member->exchanged, true, memory_order_relaxed);
        if (transports[m->peer]->descriptor)
            sleeps_early |= w->in_background || (w->between_hosts && (w->streaming || m->total >= BULK_BYTES));
    }
    while (pending) {
        bool progress = false;
        for (pc_message *m = messages; m < messages + count; m++) {
            size_t before = m->moved;
            if (before == m->total || m->error) continue;
            transports[m->peer]->move(transports[m->peer], m);
            if (m->moved == before) continue;
            progress = true;
            pending -= m->moved == m->total && m < messages + awaited;
            if (pc_message_is_mismatched(m)) {
                pc_monitor_mismatch(w->monitor, m->peer);
                return pc_abandon(transports, messages, count);
            }
        }
        if (progress) pc_wait_end(w);
        else if (!(sleeps_early ? pc_spin_briefly(w) : pc_spin(w)) && sleep_on(transports, w, messages, count))
            return pc_abandon(transports, messages, count);
    }
    return 0;
}

/* The slice of a block that the current pass works on. */
typedef struct {
    const char *value; /* its latest value: the input at first, later `result` */
    char *result;      /* in the output, or in scratch if this rank only passes it on */
    size_t size, offset;
} slice;

typedef struct {
    pc_executor *executor;
    pc_waiter *waiter;
    const pc_task *task;
    slice *slices;
    pc_message *messages;
    struct iovec *spans;
    bool first_pass;
    int unsent_limit;
} execution;

typedef struct {
    int action, peer, count, blocks[];
} step;

static const step *next_step(const step *s) { return (const step *)(s->blocks + s->count); }

static int out_of_memory(pc_waiter *w) {
    pc_monitor_fail(w->monitor, PC_FAILED, w->monitor->rank, w->call, "it ran out of memory");
    return -1;
}

static int run_round(execution *run, const step *first, int steps) {
    const step *s = first;
    size_t staged = 0;
    for (int i = 0; i < steps; i++, s = next_step(s))
        for (int k = 0; s->action >= PC_REDUCE_LEFT && k < s->count; k++)
            staged += run->slices[s->blocks[k]].size;
    char *staging = pc_arena_reserve(&run->executor->staging, staged + 64);
    if (!staging) return out_of_memory(run->waiter);
    /* The sender's array is probably aligned as ours is, and copies between like alignments are faster. */
    char *at = staging += (uintptr_t)run->task->blocks->in % 64;

    struct iovec *spans = run->spans;
    int count = 0;
    s = first;
    for (int i = 0; i < steps; i++, s = next_step(s)) {
        int used = 1;
        for (int k = 0; k < s->count; k++) {
            const slice *part = &run->slices[s->blocks[k]];
            char *data = s->action == PC_SEND ? (char *)part->value : s->action == PC_RECEIVE ? part->result : at;
            if (s->action >= PC_REDUCE_LEFT) at += part->size;
            if (part->size) spans[used++] = (struct iovec){data, part->size};
        }
        if (used == 1 && !run->first_pass) continue; /* an empty message only carries the signature */
        pc_message_start(&run->messages[count], s->peer, PC_COLLECTIVE_CHANNEL, s->action == PC_SEND,
                         run->waiter->history_hash, spans, used);
        run->messages[count++].unsent_limit = run->unsent_limit;
        spans += used;
    }
    pc_executor *executor = run->executor;
    if (executor->exchange_compressed ? executor->exchange_compressed(executor->context, run->messages, count)
                         : pc_exchange(executor->transports, run->waiter, run->messages, count, count))
        return -1;

    s = first;
    for (int i = 0; i < steps; i++, s = next_step(s))
        for (int k = 0; s->action != PC_SEND && k < s->count; k++) {
            slice *part = &run->slices[s->blocks[k]];
            if (s->action != PC_RECEIVE) {
                bool left = s->action == PC_REDUCE_LEFT;
                pc_reduce(run->task->fields, part->result, left ? staging : part->value,
                          left ? part->value : staging, part->offset, part->size);
                staging += part->size;
            }
            part->value = part->result;
        }
    return 0;
}

/* Cuts a whole value into the plan's blocks. */
static void divide(const pc_block *whole, pc_block *blocks, int count) {
    size_t units = (whole->size + PC_UNIT - 1) / PC_UNIT, start = 0;
    for (int b = 0; b < count; b++) {
        size_t end = pc_min(units * (size_t)(b + 1) / (size_t)count * PC_UNIT, whole->size);
        blocks[b] = (pc_block){whole->in ? whole->in + start : NULL,
                               whole->out ? whole->out + start : NULL, end - start, start};
        start = end;
    }
}

static pc_block slice_of(const pc_block *block, size_t start, size_t most) {
    size_t at = pc_min(start, block->size);
    return (pc_block){block->in ? block->in + at : NULL, block->out ? block->out + at : NULL,
                      pc_min(block->size - at, most), block->offset + at};
}

/* The schedule runs once for each slice of the blocks, so that the memory it needs is bounded and
 * stays in cache, and the kernel's socket buffers carry one pass while the next is reduced. */
int pc_execute(pc_executor *executor, pc_waiter *w, const pc_plan *plan, const pc_task *task) {
    size_t count = (size_t)plan->blocks, longest = 0, scratch_size = 0;
    pc_team team = {plan->owners ? executor->team : NULL, plan->owners, NULL};
    size_t shares = team.slots ? (size_t)team.slots->size : 0;
    pc_block *blocks = pc_arena_reserve(
        &executor->tables, (count + shares) * sizeof(pc_block) + count * sizeof(slice) +
                        (size_t)plan->most_steps * sizeof(pc_message) +
                        (size_t)plan->most_spans * sizeof(struct iovec));
    if (!blocks) return out_of_memory(w);
    team.shares = blocks + count;
    execution run = {executor, w, task, (slice *)(team.shares + shares), NULL, NULL, true,
                     plan->in_step ? (int)plan->slice : 0};
    run.messages = (pc_message *)(run.slices + count);
    run.spans = (struct iovec *)(run.messages + plan->most_steps);
    if (!pc_has_block_per_rank(task->collective)) divide(task->blocks, blocks, plan->blocks);
    else blocks = task->blocks;

    for (size_t b = 0; b < count; b++) {
        longest = pc_max(longest, blocks[b].size);
        if (!blocks[b].out) scratch_size += pc_min(blocks[b].size, plan->slice);
    }
    if (!pc_arena_reserve(&executor->scratch, scratch_size)) return out_of_memory(w);

    w->streaming = longest > plan->slice;
    for (size_t start = 0; run.first_pass || start < longest; start += plan->slice, run.first_pass = false) {
        char *scratch = executor->scratch.data;
        for (size_t b = 0; b < count; b++) {
            pc_block whole = slice_of(&blocks[b], start, plan->slice);
            pc_block own = team.slots ? pc_team_share(&team, &whole) : whole;
            char *result = own.out ? own.out : scratch;
            if (!own.out) scratch += own.size;
            if (team.slots && pc_team_reduce(&team, w, task->fields, &whole, result)) return -1;
            run.slices[b] = (slice){team.slots ? result : own.in, result, own.size, own.offset};
        }
        for (const int *code = plan->code; code < plan->code + plan->length;) {
            int steps = *code++;
            const step *s = (const step *)code;
            if (run_round(&run, s, steps)) return -1;
            while (steps--) s = next_step(s);
            code = (const int *)s;
        }
        for (size_t b = 0; b < count; b++) {
            slice *part = &run.slices[b];
            if (!plan->owners && plan->team_root >= 0 && part->size &&
                pc_team_broadcast(executor->team, w, plan->team_root, &part->value, part->result, part->size))
                return -1;
            if (blocks[b].out && part->size && part->value != part->result)
                pc_copy(part->result, part->value, part->size);
            if (!team.slots || (task->collective == PC_REDUCE && plan->team_root < 0)) continue;
            pc_block whole = slice_of(&blocks[b], start, plan->slice);
            if (pc_team_gather(&team, w, plan->team_root, &whole, part->result)) return -1;
        }
    }
    w->streaming = false;
    return 0;
}

/* Writes a trace: one JSON file for all ranks, in the Trace Event format.
 *
 * Events collect in a queue of fixed size. A thread writes them out every 20 ms, and so does a caller who finds the
 * queue full. Where that thread would take a rank's core, it leaves most of a burst of calls until the burst is over.
 *
 * The ranks of one host append to the file under a lock, and close its brackets each time, so it is whole whenever a
 * job ends. A rank of another host sends its text to rank 0, whose thread appends it. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/connection.h"

typedef struct pc_trace pc_trace;

/* One call. Its strings are never freed, need no escapes, and have under 3,000 bytes. Times are by pc_now. */
typedef struct {
    const char *name, *where, *algorithm;
    const char *error; /* the class of the exception that it raised, or NULL */
    double start, end, waited;
    uint64_t bytes, communicator;
    uint64_t call; /* a collective's number, or 0 */
    int peer;      /* a message's other rank, or -1 */
    int thread;    /* from pc_trace_thread, or 0 for this one */
} pc_event;

/* This thread's number. The one that opens the first trace gets the lowest. */
int pc_trace_thread(void);

typedef struct {
    int rank;
    double offset;  /* from this host's clock to rank 0's */
    double timeout; /* after which a silent socket is given up */
    int file;       /* stays open; -1 on another host, which opens `path` only if it loses `collector` */
    const char *path;
    pc_connection collector; /* to rank 0, if this is another host */
    pc_connection *sources;  /* on rank 0, the other ends of those */
    int source_count;
    bool has_spare_core;
} pc_trace_setup;

/* Takes over the sockets. On failure, returns NULL and sets errno. */
pc_trace *pc_trace_open(const pc_trace_setup *setup);

/* Each returns false if the queue is full: then flush, and call it again. */
bool pc_trace_add(pc_trace *trace, pc_event *event);
bool pc_trace_add_json(pc_trace *trace, const char *object);
void pc_trace_flush(pc_trace *trace);

/* Ends this rank's events, and waits up to `seconds` for the sources to end theirs. Returns whether they have. */
bool pc_trace_finish(pc_trace *trace, double seconds);
void pc_trace_free(pc_trace *trace); /* does nothing unless it has finished */

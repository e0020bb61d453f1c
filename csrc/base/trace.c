#include "base/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/platform.h"
#include "base/spawn.h"

#define HEAD "{\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"pycollective\",\"pid\":0,\"args\":{\"version\":1}}"
#define TAIL "\n]}\n"
enum { BUFFER_BYTES = 256 << 10, EVENT_BYTES = 4096, TAIL_BYTES = sizeof TAIL - 1, FLUSH_MILLISECONDS = 20 };
enum { QUEUED_EVENTS = 1 << 17, BURST_EVENTS = 1000 /* between two flushes */ };

/* Whole events, each of which starts with a comma and a new line. It travels as its size and then its text. */
typedef struct {
    uint64_t size;
    char text[BUFFER_BYTES + TAIL_BYTES];
} chunk;

struct pc_trace {
    pc_trace_setup setup;
    unsigned forks;
    _Atomic bool finishing, finished;
    pthread_mutex_t adding; /* guards these three; to change `first` takes `flushing` too */
    size_t first, count;    /* of the events in `queue` */
    size_t added;           /* since the thread last wrote gently */
    pthread_mutex_t flushing; /* guards these two, and the descriptors of `setup` */
    chunk outgoing;
    double flushed;
    chunk incoming; /* from a source */
    pc_event queue[QUEUED_EVENTS];
    double *heard; /* from each source */
    struct pollfd polled[];
};

static unsigned forks; /* a forked child has none of the threads, and leaves its parent's traces alone */
static pthread_mutex_t appending = PTHREAD_MUTEX_INITIALIZER; /* a file's lock keeps out only other processes */
static bool has_failed;

/* The file. */

static void lock_file(int fd, short type) {
    struct flock first_byte = {.l_type = type, .l_whence = SEEK_SET, .l_len = 1};
    while (fcntl(fd, F_SETLKW, &first_byte) && errno == EINTR) {}
}

static bool write_at(int fd, const char *data, size_t size, off_t offset) {
    for (ssize_t done; size; data += done, size -= (size_t)done, offset += done)
        if ((done = pwrite(fd, data, size, offset)) < 0) return false;
    return true;
}

/* Where the next event goes, or -1. A rank that was killed as it wrote may have left half of one. */
static off_t find_end(int fd) {
    struct stat status;
    char last[EVENT_BYTES];
    if (fstat(fd, &status)) return -1;
    if (!status.st_size) return write_at(fd, HEAD TAIL, sizeof HEAD TAIL - 1, 0) ? (off_t)sizeof HEAD - 1 : -1;
    off_t start = status.st_size > EVENT_BYTES ? status.st_size - EVENT_BYTES : 0;
    ssize_t size = pread(fd, last, sizeof last, start);
    if (size < TAIL_BYTES) return -1;
    if (!memcmp(last + size - TAIL_BYTES, TAIL, TAIL_BYTES)) return start + size - TAIL_BYTES;
    for (ssize_t at = size - 2; at > 0; at--)
        if (!memcmp(last + at - 1, "},\n", 3)) return ftruncate(fd, start + at) ? -1 : start + at;
    errno = EINVAL;
    return -1;
}

static void append(int fd, const char *path, chunk *events) {
    pthread_mutex_lock(&appending);
    if (events->size && !has_failed) {
        lock_file(fd, F_WRLCK);
        memcpy(events->text + events->size, TAIL, TAIL_BYTES);
        off_t end = find_end(fd);
        if ((has_failed = end < 0 || !write_at(fd, events->text, events->size + TAIL_BYTES, end))) {
            dprintf(STDERR_FILENO, "pycollective: the trace ends here, as %s cannot be written: %s\n", path,
                    strerror(errno));
            if (end >= 0 && !ftruncate(fd, end + TAIL_BYTES)) write_at(fd, TAIL, TAIL_BYTES, end);
        }
        lock_file(fd, F_UNLCK);
    }
    pthread_mutex_unlock(&appending);
}

/* Between hosts. */

/* Moves all of `data`, unless the other end fails or is silent for the trace's timeout. */
static bool transfer(const pc_trace *trace, pc_connection *connection, void *data, size_t size, bool sending) {
    for (char *at = data, *end = at + size; at < end;) {
        ssize_t done = pc_connection_move_within(connection, sending, at, (size_t)(end - at), trace->setup.timeout);
        if (done <= 0) return false;
        at += done;
    }
    return true;
}

static void hang_up(pc_connection *connection) {
    shutdown(connection->fd, SHUT_RDWR); /* a forked child may hold it too */
    pc_connection_close(connection);
}

/* An empty chunk tells rank 0 that we are alive. Rank 0 never writes, so a readable socket means that it has gone. */
static void deliver(pc_trace *trace, chunk *events) {
    pc_trace_setup *setup = &trace->setup;
    if (!events->size && pc_now() < trace->flushed + setup->timeout / 4) return;
    trace->flushed = pc_now();
    if (setup->collector.fd >= 0) {
        bool gone = poll(&(struct pollfd){setup->collector.fd, POLLIN, 0}, 1, 0) > 0;
        if (!gone && transfer(trace, &setup->collector, events, sizeof events->size + events->size, true)) return;
        hang_up(&setup->collector);
    }
    if (setup->file < 0 && events->size) setup->file = open(setup->path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    append(setup->file, setup->path, events);
}

/* Events, formatted by hand: snprintf would take longer than a short call does. */

static char *put(char *at, const char *text) { return stpcpy(at, text); }

#define TENS(digit) digit "0" digit "1" digit "2" digit "3" digit "4" digit "5" digit "6" digit "7" digit "8" digit "9"
static const char PAIRS[] =
    TENS("0") TENS("1") TENS("2") TENS("3") TENS("4") TENS("5") TENS("6") TENS("7") TENS("8") TENS("9");

/* From the last digit back, two at a time. */
static inline char *put_integer(char *at, uint64_t value) {
    char *end = at + 1;
    for (uint64_t limit = 10; value >= limit && end < at + 20; limit *= 10) end++;
    for (char *pair = end; value >= 10; value /= 100) memcpy(pair -= 2, PAIRS + 2 * (value % 100), 2);
    if ((end - at) % 2) *at = (char)('0' + value);
    return end;
}

static inline char *put_microseconds(char *at, double seconds) {
    if (seconds <= 0) return put(at, "0");
    uint64_t nanoseconds = (uint64_t)(int64_t)(seconds * 1e9);
    at = put_integer(at, nanoseconds / 1000);
    at[0] = '.';
    at[1] = (char)('0' + nanoseconds % 1000 / 100);
    memcpy(at + 2, PAIRS + 2 * (nanoseconds % 100), 2);
    return at + 4;
}

static char *put_event(char *at, const pc_trace_setup *setup, const pc_event *event) {
    if (!event->name) {
        at = put(put(at, ",\n"), event->where);
        free((char *)event->where);
        return at;
    }
    double duration = event->end - event->start;
    at = put(put(at, ",\n{\"ph\":\"X\",\"name\":\""), event->name);
    at = put_integer(put(at, "\",\"pid\":"), (uint64_t)setup->rank);
    at = put_integer(put(at, ",\"tid\":"), (uint64_t)event->thread);
    at = put_microseconds(put(at, ",\"ts\":"), event->start + setup->offset);
    at = put_microseconds(put(at, ",\"dur\":"), duration);
    at = put(put(at, ",\"args\":{\"where\":\""), event->where);
    at = put(put(at, "\",\"algorithm\":\""), event->algorithm);
    if (event->error) at = put(put(at, "\",\"error\":\""), event->error);
    at = put_integer(put(at, "\",\"bytes\":"), event->bytes);
    at = put_microseconds(put(at, ",\"waited_us\":"), event->waited < duration ? event->waited : duration);
    at = put_integer(put(at, ",\"comm\":"), event->communicator);
    if (event->call) at = put_integer(put(at, ",\"call\":"), event->call);
    if (event->peer >= 0) at = put_integer(put(at, ",\"peer\":"), (uint64_t)event->peer);
    return put(at, "}}");
}

/* Writes the oldest events: all of them, unless `gently` and the program is in a burst of calls. */
static void write_events(pc_trace *trace, bool gently) {
    chunk *text = &trace->outgoing;
    pthread_mutex_lock(&trace->flushing);
    pthread_mutex_lock(&trace->adding);
    size_t count = gently && trace->added > BURST_EVENTS ? pc_min(trace->count, BURST_EVENTS) : trace->count;
    if (gently) trace->added = 0;
    pthread_mutex_unlock(&trace->adding);
    char *at = text->text;
    for (size_t i = 0; i < count; i++) {
        at = put_event(at, &trace->setup, &trace->queue[(trace->first + i) % QUEUED_EVENTS]);
        if (at + EVENT_BYTES <= text->text + BUFFER_BYTES) continue;
        text->size = (size_t)(at - text->text);
        deliver(trace, text);
        at = text->text;
    }
    text->size = (size_t)(at - text->text);
    deliver(trace, text);
    pthread_mutex_lock(&trace->adding);
    trace->count -= count;
    trace->first = trace->count ? (trace->first + count) % QUEUED_EVENTS : 0; /* so that few pages are touched */
    pthread_mutex_unlock(&trace->adding);
    pthread_mutex_unlock(&trace->flushing);
}

void pc_trace_flush(pc_trace *trace) {
    if (trace->forks == forks) write_events(trace, false);
}

/* Appends a source's next chunk, if one has begun to arrive. Returns false if the source has ended. */
static bool receive_chunk(pc_trace *trace, int index) {
    chunk *events = &trace->incoming;
    pc_connection *source = &trace->setup.sources[index];
    ssize_t got = pc_connection_move_within(source, false, &events->size, sizeof events->size, 0);
    if (got <= 0) return got && errno == EAGAIN;
    if (!transfer(trace, source, (char *)&events->size + got, sizeof events->size - (size_t)got, false) ||
        events->size > BUFFER_BYTES || !transfer(trace, source, events->text, events->size, false))
        return false;
    append(trace->setup.file, trace->setup.path, events);
    trace->heard[index] = pc_now();
    return true;
}

/* Appends a chunk from each source that has one. Returns how many sources are left. */
static int collect(pc_trace *trace) {
    pc_connection *sources = trace->setup.sources;
    int left = 0, count = trace->setup.source_count, milliseconds = FLUSH_MILLISECONDS;
    for (int i = 0; i < count; i++) {
        trace->polled[i] = (struct pollfd){sources[i].fd, POLLIN, 0};
        if (pc_connection_may_hold_more(&sources[i])) milliseconds = 0;
    }
    poll(trace->polled, (nfds_t)count, milliseconds);
    double now = pc_now();
    for (int i = 0; i < count; i++) {
        if (sources[i].fd < 0) continue;
        bool ready = trace->polled[i].revents || pc_connection_may_hold_more(&sources[i]);
        if (ready ? !receive_chunk(trace, i) : now > trace->heard[i] + trace->setup.timeout) hang_up(&sources[i]);
        left += sources[i].fd >= 0;
    }
    return left;
}

static void *serve(void *argument) {
    pc_trace *trace = argument;
    while (collect(trace) || !trace->finishing) write_events(trace, !trace->setup.has_spare_core);
    trace->finished = true;
    return NULL;
}

/* Adding events. */

int pc_trace_thread(void) {
    static _Atomic int threads;
    static _Thread_local int number;
    return number ? number : (number = ++threads);
}

bool pc_trace_add(pc_trace *trace, pc_event *event) {
    if (trace->forks != forks) return true;
    if (!event->thread) event->thread = pc_trace_thread();
    pthread_mutex_lock(&trace->adding);
    bool fits = trace->count < QUEUED_EVENTS;
    if (fits) trace->queue[(trace->first + trace->count++) % QUEUED_EVENTS] = *event;
    trace->added += fits;
    pthread_mutex_unlock(&trace->adding);
    return fits;
}

bool pc_trace_add_json(pc_trace *trace, const char *object) {
    char *copy = strdup(object);
    if (!copy || pc_trace_add(trace, &(pc_event){.where = copy})) return true;
    free(copy);
    return false;
}

/* Opening and closing. */

static void count_fork(void) {
    forks++;
    appending = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

pc_trace *pc_trace_open(const pc_trace_setup *setup) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pc_trace_thread();
    size_t count = (size_t)setup->source_count;
    size_t each = sizeof(struct pollfd) + sizeof(double) + sizeof(pc_connection);
    pc_trace *trace = calloc(1, sizeof *trace + count * each + strlen(setup->path) + 1);
    if (!trace) return NULL;
    trace->setup = *setup;
    trace->heard = (double *)(trace->polled + count);
    trace->setup.sources = (pc_connection *)(trace->heard + count);
    trace->setup.path = strcpy((char *)(trace->setup.sources + count), setup->path);
    trace->forks = forks;
    pthread_mutex_init(&trace->adding, NULL);
    pthread_mutex_init(&trace->flushing, NULL);
    for (size_t i = 0; i < count; i++) {
        trace->setup.sources[i] = setup->sources[i];
        trace->heard[i] = pc_now();
    }
    pthread_t thread;
    int error = pc_spawn(&thread, serve, trace);
    if (!error) {
        pthread_detach(thread);
        return trace;
    }
    free(trace);
    errno = error;
    return NULL;
}

bool pc_trace_finish(pc_trace *trace, double seconds) {
    if (trace->forks != forks) return true;
    pc_trace_flush(trace);
    pthread_mutex_lock(&trace->flushing);
    if (trace->setup.collector.fd >= 0) hang_up(&trace->setup.collector);
    pthread_mutex_unlock(&trace->flushing);
    trace->finishing = true;
    for (double deadline = pc_now() + seconds; !trace->finished && pc_now() < deadline;) pc_nap(1e-3);
    return trace->finished;
}

void pc_trace_free(pc_trace *trace) {
    if (trace->finished) free(trace);
}

#include "transports/mpi.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"

/* A short message is sent whole. A longer one sends its header first, and its blocks are received
 * only once that header has been checked, so MPI never sees a receive that is too short. */
#define WHOLE_BYTES ((size_t)8192)
#define MOST_BYTES ((size_t)1 << 30) /* counts are ints before MPI 4 */

typedef struct {
    uint64_t space[8]; /* larger than any MPI_Status */
} status;

/* A message in flight: one request for the header or the whole of it, and one for each part of a body. */
typedef struct {
    bool first_done;
    int pending; /* of `bodies` */
    pc_mpi_handle first, *bodies;
    char buffer[];
} transfer;

static bool post(pc_mpi *mpi, pc_message *m, void *data, size_t size, bool body, pc_mpi_handle *request) {
    *request = 0;
    int error = (m->sending ? mpi->isend : mpi->irecv)(data, (int)size, mpi->byte, m->peer / mpi->threads,
                                                       mpi->first_tag + 2 * m->channel + body, mpi->comm, request);
    if (error) m->error = error;
    return !error;
}

static bool is_done(pc_mpi *mpi, pc_message *m, pc_mpi_handle *request) {
    int done = 0, error = mpi->test(request, &done, &(status){0});
    if (error) m->error = error;
    return done && !m->error;
}

/* MPI's codes are positive, so an error of our own is a negated errno. */
static void describe(pc_transport *transport, int error, char text[PC_ERROR_BYTES]) {
    if (error < 0) snprintf(text, PC_ERROR_BYTES, "%s", strerror(-error));
    else if (((pc_mpi *)transport)->error_string(error, text, &(int){0}))
        snprintf(text, PC_ERROR_BYTES, "MPI error %d", error);
}

static void copy_spans(pc_message *m, char *flat, size_t size) {
    const char *end = flat + size;
    for (const struct iovec *span = m->spans; flat < end; flat += span++->iov_len)
        if (span->iov_len)
            memcpy(m->sending ? flat : span->iov_base, m->sending ? span->iov_base : flat, span->iov_len);
}

static void post_bodies(pc_mpi *mpi, pc_message *m, transfer *t) {
    if (!(t->bodies = malloc(((size_t)m->span_count + m->total / MOST_BYTES) * sizeof *t->bodies))) m->error = -ENOMEM;
    for (const struct iovec *span = m->spans + 1; span < m->spans + m->span_count; span++)
        for (size_t at = 0; at < span->iov_len && !m->error; at += MOST_BYTES)
            t->pending += post(mpi, m, (char *)span->iov_base + at, pc_min(span->iov_len - at, MOST_BYTES), true,
                               &t->bodies[t->pending]);
}

static void start(pc_mpi *mpi, pc_message *m) {
    size_t size = !m->sending ? WHOLE_BYTES : m->total <= WHOLE_BYTES ? m->total : sizeof(pc_message_header);
    transfer *t = m->state = malloc(sizeof *t + size);
    if (!t) {
        m->error = -ENOMEM;
        return;
    }
    *t = (transfer){0};
    if (m->sending) copy_spans(m, t->buffer, size);
    t->first_done = !post(mpi, m, t->buffer, size, false, &t->first);
    if (m->sending && size < m->total) post_bodies(mpi, m, t);
}

static void finish(pc_message *m) {
    free(((transfer *)m->state)->bodies);
    free(m->state);
    m->state = NULL;
}

static void move(pc_transport *transport, pc_message *m) {
    pc_mpi *mpi = (pc_mpi *)transport;
    if (!m->state) start(mpi, m);
    if (m->error) return;
    transfer *t = m->state;
    if (!t->first_done) {
        if (!(t->first_done = is_done(mpi, m, &t->first))) return;
        m->moved = sizeof(pc_message_header);
        if (!m->sending) {
            memcpy(&m->header, t->buffer, sizeof(pc_message_header));
            if (pc_message_is_mismatched(m)) {
                finish(m);
                return;
            }
            if (m->total <= WHOLE_BYTES) copy_spans(m, t->buffer, m->total);
            else post_bodies(mpi, m, t);
        }
    }
    while (t->pending && is_done(mpi, m, &t->bodies[t->pending - 1])) t->pending--;
    if (t->pending || m->error) return;
    m->moved = m->total;
    finish(m);
}

/* An error counts as a message, so that the receive meets it and reports it. */
static bool arrived(pc_transport *transport, int peer) {
    pc_mpi *mpi = (pc_mpi *)transport;
    int found = 0;
    int tag = mpi->first_tag + 2 * PC_P2P_CHANNEL;
    return mpi->iprobe(peer / mpi->threads, tag, mpi->comm, &found, &(status){0}) || found;
}

/* The transfer is never freed, as MPI may go on using it. Only receives are cancelled, since MPI
 * has deprecated cancelling a send. */
static void abandon(pc_transport *transport, pc_message *m) {
    pc_mpi *mpi = (pc_mpi *)transport;
    transfer *t = m->state;
    if (!t) return;
    mpi->has_abandoned = true;
    m->state = NULL;
    for (int i = t->first_done ? 0 : -1; i < t->pending && !m->sending && !m->error; i++) {
        pc_mpi_handle *request = i < 0 ? &t->first : &t->bodies[i];
        mpi->cancel(request);
        is_done(mpi, m, request);
    }
}

void pc_mpi_open(pc_mpi *mpi, const uintptr_t *functions, pc_mpi_handle comm, pc_mpi_handle byte, uint64_t identity,
                 int threads) {
    *mpi = (pc_mpi){
        .transport = {.move = move, .arrived = arrived, .describe = describe, .abandon = abandon},
        .isend = (pc_mpi_post)functions[0],
        .irecv = (pc_mpi_post)functions[1],
        .test = (void *)functions[2],
        .cancel = (void *)functions[3],
        .iprobe = (void *)functions[4],
        .error_string = (void *)functions[5],
        .comm = comm,
        .byte = byte,
        /* MPI reuses a freed communicator's context, with any messages that nobody received. */
        .first_tag = (int)(identity % 8000 * 4),
        .threads = threads,
    };
}

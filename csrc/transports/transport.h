/* The interface of a transport, which moves messages to and from peers, in order, without blocking. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#include "base/doorbell.h"

/* Point-to-point messages have a channel of their own, since they may be received long after
 * collectives that were called later. */
enum pc_channel { PC_COLLECTIVE_CHANNEL, PC_P2P_CHANNEL };

typedef struct {
    uint64_t history_hash; /* stands for the communicator, the call's number and every signature so far */
    uint64_t size;
} pc_message_header;

/* Only one message for each peer, channel and direction is under way at a time. */
typedef struct {
    int peer, channel;
    bool sending;
    pc_message_header header, expected;
    struct iovec *spans; /* what is left to move; at first the header and then each block */
    int span_count;
    size_t moved, total; /* with the header */
    int error;           /* once the connection is broken: an errno, or a code for `describe` */
    void *state;         /* the transport's own */
    bool nontemporal;    /* what it receives is part of something too large for the cache */
    int unsent_limit;    /* if not 0, the most bytes that should wait in a socket for their turn on the wire */
} pc_message;

#define PC_ERROR_BYTES 1024 /* at least any MPI_MAX_ERROR_STRING */

typedef struct pc_transport pc_transport;
struct pc_transport {
    void (*move)(pc_transport *transport, pc_message *m); /* moves as much as it can without blocking */
    void (*close)(pc_transport *transport);
    /* The rest may be NULL. */
    pc_doorbell *doorbells; /* one for each channel, which rings when a peer has moved something of ours */
    int (*descriptor)(pc_transport *transport, const pc_message *m); /* to sleep on, or -1 */
    bool (*flushed)(pc_transport *transport, int peer); /* would our messages outlive this process? */
    void (*describe)(pc_transport *transport, int error, char text[PC_ERROR_BYTES]); /* as strerror */
    /* These two are only for a transport that uses a message's memory between calls of `move`. */
    void (*abandon)(pc_transport *transport, pc_message *m); /* gives up on a message */
    bool (*arrived)(pc_transport *transport, int peer);      /* has a point-to-point message come? */
};

/* `spans` holds the blocks from index 1 on. This puts the header at index 0. */
static inline void pc_message_start(pc_message *m, int peer, int channel, bool sending, uint64_t history_hash,
                                    struct iovec *spans, int span_count) {
    size_t size = 0;
    for (int i = 1; i < span_count; i++) size += spans[i].iov_len;
    pc_message_header header = {history_hash, size};
    *m = (pc_message){peer, channel, sending, header, header, spans, span_count, 0,
                      sizeof header + size, 0, 0, false, 0};
    spans[0] = (struct iovec){&m->header, sizeof header};
}

static inline void pc_message_advance(pc_message *m, size_t size) {
    m->moved += size;
    for (; m->span_count && size >= m->spans->iov_len; m->spans++, m->span_count--)
        size -= m->spans->iov_len;
    if (!size) return;
    m->spans->iov_base = (char *)m->spans->iov_base + size;
    m->spans->iov_len -= size;
}

/* Has a header arrived that belongs to some other call? */
static inline bool pc_message_is_mismatched(const pc_message *m) {
    return m->moved >= sizeof m->header &&
           (m->header.history_hash != m->expected.history_hash || m->header.size != m->expected.size);
}

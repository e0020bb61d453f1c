/* A transfer is one send or one receive of a point-to-point message. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PC_DESCRIPTION_BYTES 112
enum { PC_ANY_SOURCE = -1 };

enum pc_transfer_state {
    PC_IN_FLIGHT,
    PC_DELIVERED,
    PC_CANCELLED,
    PC_PEER_LEFT, /* without sending the message, or without receiving it */
    PC_ABORTED,   /* the communicator has failed or closed */
};

/* The caller zeroes it, fills in the first group, and keeps it and its data valid
 * while it is in flight. Once a receive has matched, that group describes the message. */
typedef struct pc_transfer {
    _Alignas(8) char description[PC_DESCRIPTION_BYTES]; /* of the value; for a receive, of what `data` can hold */
    char *data;                                         /* for a receive, NULL if the message does not fit */
    size_t size;
    uint64_t tag;
    int peer;
    bool sending, any_tag;
    bool peeks;          /* a probe: it only finds a message, which stays in line */
    bool outlasts_peers; /* a receive from any source that goes on when all have left */
    bool waits;          /* a send whose body, if long, stays here until a receive has matched it */

    _Atomic int state; /* released after everything else, which then never changes */
    char *buffer;      /* if not NULL, the body is here and not in `data`. The caller frees it. */

    struct pc_transfer *next;
    void *owner;    /* see pc_matcher_post */
    bool internal;  /* the matcher made it, and frees it */
    bool announced; /* a send whose receiver has its envelope */
    uint64_t id;    /* the order of posting; then, for a message that waits, its number at the sender */
    size_t moved;
} pc_transfer;

typedef struct pc_matcher pc_matcher;

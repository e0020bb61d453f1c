/* One socket's state machine: it is accepted or dialled, secured by TLS if need be, and then authenticated. After
 * that a control socket carries frames, and any other is parked until pc_endpoint_take hands it to its user.
 *
 * This layer returns what has happened, and peers.c acts on it. Everything here needs pc_lock. */
#pragma once
#include "base/bytes.h"
#include "base/connection.h"
#include "control/addresses.h"
#include "control/frames.h"
#include "control/handshake.h"

typedef struct pc_endpoint pc_endpoint; /* here, only a tag for a socket's owner */

/* What a socket needs to know of its job. */
typedef struct {
    uint8_t key[PC_DIGEST_BYTES];
    uint64_t id;
    int rank, size;
    double silence_timeout;
    bool encrypts;
} pc_job;

enum pc_socket_state {
    PC_LISTENING,
    PC_CONNECTING,
    PC_AWAITS_OPENING, /* the other end's first byte, which says whether TLS follows */
    PC_SECURING,
    PC_AWAITS_CHALLENGE,
    PC_AWAITS_PROOF,
    PC_AWAITS_ANSWER,
    PC_OPEN,
    PC_PARKED,
    PC_CLOSED, /* only the control thread frees it, since that thread may be polling it */
};

typedef struct pc_socket {
    struct pc_socket *next;
    pc_endpoint *endpoint;
    enum pc_socket_state state;
    pc_connection connection;
    int error; /* why the dial of a parked socket failed, or 0 */
    int rank;  /* of the other end; -1 for an accepted socket until it is authenticated, and for a client */
    bool dialed;
    double deadline; /* of the handshake; for a listener, the end of a pause in accepting */
    pc_handshake handshake;
    size_t received; /* bytes of the current handshake message */
    pc_bytes in, out;
} pc_socket;

extern pc_socket *pc_sockets; /* all those of the process, newest first */

static inline bool pc_socket_is_control(const pc_socket *s) {
    return s->rank >= 0 && s->handshake.proof.hello.purpose == PC_FOR_CONTROL;
}

/* Is it the client of a survey? */
static inline bool pc_socket_is_client(const pc_socket *s) {
    return s->state == PC_OPEN && s->handshake.proof.hello.purpose == PC_FOR_SURVEY;
}

static inline bool pc_socket_is_in_handshake(const pc_socket *s) {
    return s->state >= PC_CONNECTING && s->state <= PC_AWAITS_ANSWER;
}

/* These two return NULL if memory runs out. The first takes `fd` over. The second sets *error to 0,
 * or to the errno of a dial that failed at once. */
pc_socket *pc_socket_listen(pc_endpoint *endpoint, int fd);
pc_socket *pc_socket_dial(pc_endpoint *endpoint, const pc_job *job, int rank, const pc_address *address, int purpose,
                          uint64_t scope, int *error);

/* The events to poll for, or 0. */
short pc_socket_events(const pc_socket *s, double now);

/* Advances a socket that poll found ready. Returns one of these, or the errno with which it failed. */
enum { PC_NO_EVENT = 0, PC_OPENED = -1 /* it is now PC_OPEN */, PC_READ = -2 /* `in` has grown */ };
int pc_socket_serve(pc_socket *s, const pc_job *job);

/* Must it be served again before a poll? */
static inline bool pc_socket_may_hold_more(const pc_socket *s) {
    return s->state >= PC_AWAITS_CHALLENGE && s->state <= PC_OPEN && pc_connection_may_hold_more(&s->connection);
}

/* Sets *frame to the oldest frame received, or to NULL if it is not yet whole. Returns 0 or EPROTO. */
int pc_socket_peek_frame(const pc_socket *s, const pc_frame **frame);
void pc_socket_drop_frame(pc_socket *s);

bool pc_socket_queue_frame(pc_socket *s, const pc_frame *frame, const void *payload); /* false if out of memory */
void pc_socket_flush(pc_socket *s); /* sends as much of the queue as it can without blocking */

void pc_socket_close(pc_socket *s);

/* Closes a socket other than a control socket. If we dialled it, parks the error for its user. */
void pc_socket_fail(pc_socket *s, int error);

/* Closes a communicator's data sockets that nobody has taken. */
void pc_sockets_close_untaken(const pc_endpoint *endpoint, uint64_t scope);
void pc_sockets_free_closed(void);

/* Shared by the files of the control plane. Everything here needs pc_lock. */
#pragma once
#include <pthread.h>

#include "control/monitor.h"
#include "control/endpoint.h"

extern pthread_mutex_t pc_lock;

enum pc_frame_type { PC_PING, PC_BYE, PC_STATUS, PC_HISTORY, PC_FAULT, PC_NO_MONITOR, PC_VOTE, PC_CUT };

typedef struct {
    uint32_t type, size; /* of the payload that follows */
    uint64_t monitor;
} pc_frame;

#define PC_FRAME_LIMIT (1 << 17)

typedef struct {
    char *data;
    size_t size, capacity;
} pc_bytes;

typedef struct pc_socket {
    struct pc_socket *next;
    pc_endpoint *endpoint;
    enum {
        PC_LISTENING, PC_CONNECTING, PC_AWAITS_CHALLENGE, PC_AWAITS_PROOF, PC_AWAITS_ANSWER,
        PC_OPEN, PC_PARKED, PC_CLOSED /* the thread frees it, since it may be polling it */
    } state;
    int fd, error;
    int rank; /* of the other end; -1 for a stranger */
    bool dialed;
    double deadline; /* of the handshake; for a listener, the end of a pause */
    pc_handshake handshake;
    size_t received; /* of the current handshake message */
    pc_bytes in, out;
} pc_socket;

typedef struct {
    pc_address address[2];
    pc_socket *route; /* two ranks may dial each other at once; each sends on one socket only */
    bool connected;   /* now or earlier */
    bool gone;        /* its last socket has closed, or it could not be dialled */
    bool ended;       /* it said goodbye, or this process is a witness of its death */
    bool cut_off, has_cut_us_off; /* for good, whether or not it is alive */
    int error;                    /* why a frame was lost, for which the next beat cuts it off */
    double heard;
} pc_peer;

struct pc_endpoint {
    pc_endpoint *next;
    uint8_t key[PC_DIGEST_BYTES];
    int rank, size;
    uint64_t job;
    double silence_timeout, beat, next_beat;
    double resumed; /* when this process last went on after it was stopped; 0 if never */
    pc_monitor *monitors;
    pc_peer peers[];
};

extern pc_endpoint *pc_endpoints;
extern pc_socket *pc_sockets;

/* Has this process been stopped for so long that it has missed a beat? */
static inline bool pc_endpoint_is_overdue(const pc_endpoint *endpoint, double now) {
    return endpoint->next_beat && now > endpoint->next_beat + endpoint->beat;
}

/* membership.c */
void pc_peer_cut_off(pc_endpoint *endpoint, int rank, enum pc_fault_kind kind, int error);
void pc_peer_disconnect(pc_endpoint *endpoint, int rank, int error); /* its last control socket has failed */
void pc_endpoint_resume(pc_endpoint *endpoint, double now);   /* after this process was stopped */
void pc_vote_keep(pc_monitor *c, int rank, const pc_frame *frame, const void *payload);

/* thread.c */
void pc_thread_install(void); /* needs no lock */
int pc_thread_wake(void);     /* starts it if need be; 0 or an errno */
void pc_thread_retire(void);  /* stops it once no endpoint is left; releases pc_lock */

/* sockets.c */
pc_socket *pc_socket_add(pc_endpoint *endpoint, int fd, int state);
int pc_socket_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope); /* 0 or ENOMEM */
short pc_socket_events(const pc_socket *s, double now);
void pc_socket_serve(pc_socket *s);
void pc_socket_fail(pc_socket *s, int error);
void pc_socket_close(pc_socket *s);
void pc_send_frame(pc_endpoint *endpoint, int rank, int type, uint64_t monitor, const void *payload,
                   size_t size); /* dials on first use */

/* monitor.c */
void pc_monitors_receive(pc_endpoint *endpoint, int rank, const pc_frame *frame, const void *payload);
void pc_monitors_beat(pc_endpoint *endpoint);
void pc_monitors_lose(pc_endpoint *endpoint, int rank, enum pc_fault_kind kind, int error);

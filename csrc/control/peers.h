/* An endpoint's table of the other ranks of its job. This layer sends frames to them, exchanges
 * heartbeats, and decides when one is dead or must be cut off. It follows the rules in membership.h,
 * on which the safety of recovery rests. Everything here needs pc_lock. */
#pragma once
#include "control/handlers.h"
#include "control/sockets.h"

typedef struct {
    pc_address address[2]; /* by pc_route */
    pc_socket *sender;     /* two ranks may dial each other at once, so each picks one socket to send on */
    bool connected;        /* now or earlier */
    bool gone;             /* its last socket has closed, or it could not be dialled */
    bool ended;            /* it sent PC_BYE, or this process is a witness of its death */
    bool cut_off;          /* we treat it as lost for good, whether or not it is alive */
    bool has_cut_us_off;
    int error;             /* why a frame to it was lost, for which the next heartbeat cuts it off */
    int refusal;           /* why it could not join, though it has the key: see judge_terms in sockets.c */
    double heard;          /* when it last sent anything */
} pc_peer;

struct pc_endpoint {
    pc_endpoint *next;
    pc_job job;
    double heartbeat_seconds, next_heartbeat;
    double resumed; /* when this process last resumed after being stopped; 0 if never */
    const pc_handlers *handlers;
    struct pc_monitor *monitors; /* only the handlers look inside */
    /* Set once the rank has joined: see survey.h. A frame of NULL says that the socket is a new client. */
    struct pc_survey *survey;
    void (*on_survey)(pc_socket *s, const pc_frame *frame);
    pc_peer peers[];             /* by rank in the job */
};

/* Queues a frame, and dials the peer on first use. */
void pc_peer_send(pc_endpoint *endpoint, int rank, enum pc_frame_type type, uint64_t monitor, const void *payload,
                  size_t size);

/* Treats the peer as lost from now on, and tells both the monitors and the peer itself. */
void pc_peer_cut_off(pc_endpoint *endpoint, int rank, enum pc_fault_kind kind, int error);

/* Starts a connection. Returns NULL if memory runs out; any other failure goes to pc_peers_fail_socket. */
pc_socket *pc_peer_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope);

void pc_peers_serve_socket(pc_socket *s); /* one that poll found ready */
void pc_peers_fail_socket(pc_socket *s, int error);

/* Sends heartbeats and cuts off silent peers. `stalled` says that this process was itself just stopped. */
void pc_peers_heartbeat(pc_endpoint *endpoint, double now, bool stalled);

/* Is it on this host? */
bool pc_peer_is_local(const pc_peer *peer);

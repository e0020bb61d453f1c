/* The events that an endpoint reports to the monitors above it. This table is the only way in which
 * the lower layers of the control plane reach them. Every handler is called with pc_lock held, and
 * `rank` is a rank of the job. */
#pragma once
#include "codes.h"
#include "control/frames.h"

typedef struct pc_endpoint pc_endpoint;

typedef struct {
    /* A frame for some monitor has arrived. */
    void (*on_frame)(pc_endpoint *endpoint, int rank, const pc_frame *frame, const void *payload);
    /* It is time for a heartbeat. */
    void (*on_heartbeat)(pc_endpoint *endpoint);
    /* A peer has died, is cut off, or cannot be dialled. `error` is an errno, or 0. */
    void (*on_peer_lost)(pc_endpoint *endpoint, int rank, enum pc_fault_kind kind, int error);
    /* This process is a forked child, and has closed the endpoint's sockets. */
    void (*on_fork)(pc_endpoint *endpoint);
} pc_handlers;

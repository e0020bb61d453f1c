/* The format of the messages on a control socket. Each is a pc_frame, followed by its payload. */
#pragma once
#include <stdint.h>

enum pc_frame_type {
    PC_PING,       /* a heartbeat */
    PC_BYE,        /* the sender is closing its endpoint */
    PC_STATUS,     /* how many calls the sender has made on a communicator, and their history hash */
    PC_HISTORY,    /* the signatures of its latest calls */
    PC_FAULT,      /* why the communicator has failed */
    PC_NO_MONITOR, /* the sender has closed the communicator */
    PC_VOTE,       /* a message of the agreement after a failure */
    PC_CUT,        /* the sender has cut the receiver off */
    PC_ASK,        /* a survey's question */
    PC_ANSWER,     /* one rank's answer to it */
};

typedef struct {
    uint32_t type;
    uint32_t size;    /* of the payload: a multiple of 8, so that frames stay aligned */
    uint64_t monitor; /* the id of the communicator, or 0 if the frame concerns none */
} pc_frame;

#define PC_FRAME_LIMIT (1 << 17) /* bytes of payload */

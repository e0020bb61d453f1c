/* A survey asks every rank of a job what it is doing, for `pycollective status` and the report of a long wait.
 *
 * The client connects to one rank's Unix listener, as the user who owns that rank, and is sent the job's roster.
 * It then sends PC_ASK. The question floods the control sockets that are open already, so it gets round a stopped
 * rank, and each answer goes back the way that the question came. A survey opens no connection between ranks, and
 * drops its frames where a queue is long, so it cannot fail the job.
 *
 * A rank answers twice, in JSON. The control thread sends its waits and its progress at once. Another thread sends
 * the lines of Python that it is at, when it gets the GIL. _diagnostics/survey.py is the client. */
#pragma once
#include "control/monitor.h"

/* Starts a PC_ASK or a PC_ANSWER between ranks, and a PC_ANSWER to a client. */
typedef struct {
    int32_t origin; /* the rank that has the client */
    int32_t value;  /* in a question, its serial number; in an answer, the rank that gives it */
} pc_survey_header;

/* Makes the endpoint take part in surveys, for the calling thread. Returns false if memory runs out. */
bool pc_survey_open(pc_endpoint *endpoint, const char *roster, size_t size);

/* Sets the function that finds the lines. It runs on a thread of its own, and must call pc_survey_send_lines once.
 * Setting NULL waits for that thread. */
void pc_survey_set_locator(void (*locate)(void));
void pc_survey_send_lines(const char *text, size_t size);

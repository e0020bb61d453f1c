/* A timer for calls that block with the GIL held and cannot be interrupted, such as MPI_Init. */
#pragma once

/* After `seconds`, writes `text` to stderr and then, if `status` is not 0, ends the process with
 * it. Returns a descriptor, which cancels the timer when it is closed; or a negated errno. */
int pc_watchdog_start(double seconds, const char *text, int status);

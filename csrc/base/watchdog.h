/* A timer for calls that block with the GIL held and cannot be interrupted, such as MPI_Init. */
#pragma once

/* Ends this rank of an MPI job with `status`, and with it the job. */
void pc_abort_mpi_job(int status);

/* After `seconds`, writes `text` to stderr and then, if `status` is not 0, calls pc_abort_mpi_job.
 * Returns a descriptor, which cancels the timer when it is closed; or a negated errno. */
int pc_watchdog_start(double seconds, const char *text, int status);

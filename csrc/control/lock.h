/* How the control thread and the program's threads share the control plane: one lock guards all of
 * its state, and a pipe wakes the thread when the sockets to poll have changed. */
#pragma once
#include <pthread.h>

extern pthread_mutex_t pc_lock;
extern int pc_wakeup_fd; /* the pipe's end for writing, or -1 while there is no thread */

/* Ends the control thread's poll, if there is a thread. Needs pc_lock. Returns 0 or an errno. */
int pc_wakeup(void);

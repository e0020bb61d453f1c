#include "control/lock.h"

#include <errno.h>
#include <unistd.h>

pthread_mutex_t pc_lock = PTHREAD_MUTEX_INITIALIZER;
int pc_wakeup_fd = -1;

int pc_wakeup(void) { return pc_wakeup_fd >= 0 && write(pc_wakeup_fd, "", 1) < 0 && errno != EAGAIN ? errno : 0; }

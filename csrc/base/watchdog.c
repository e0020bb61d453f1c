#include "base/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"
#include "base/spawn.h"

typedef struct {
    double deadline;
    int status, pipe[2];
    char text[];
} watchdog;

static void *watch(void *argument) {
    watchdog *w = argument;
    struct pollfd cancel = {w->pipe[0], POLLIN, 0};
    for (double left; !cancel.revents && (left = w->deadline - pc_now()) > 0;)
        poll(&cancel, 1, (int)ceil(fmin(left, 3600) * 1e3));
    if (!cancel.revents) {
        dprintf(STDERR_FILENO, "%s", w->text);
        if (w->status) _exit(w->status);
    }
    close(w->pipe[0]);
    free(w);
    return NULL;
}

int pc_watchdog_start(double seconds, const char *text, int status) {
    watchdog *w = malloc(sizeof *w + strlen(text) + 1);
    if (!w || pipe(w->pipe)) {
        int error = errno;
        free(w);
        return -error;
    }
    w->deadline = pc_now() + seconds;
    w->status = status;
    strcpy(w->text, text);
    for (int end = 0; end < 2; end++) fcntl(w->pipe[end], F_SETFD, FD_CLOEXEC);
    pthread_t id;
    int handle = w->pipe[1], error = pc_spawn(&id, watch, w);
    if (!error) {
        pthread_detach(id);
        return handle;
    }
    close(w->pipe[0]);
    close(handle);
    free(w);
    return -error;
}

#include "base/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "base/platform.h"
#include "base/spawn.h"

#define DRAIN_SECONDS 2

typedef struct {
    double deadline;
    int status, pipe[2];
    char text[];
} watchdog;

/* A launcher that hears of an abort drops the output that it has not read yet, which says why. */
static void drain_output(void) {
    double deadline = pc_now() + DRAIN_SECONDS;
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        struct stat file;
        int unread;
        if (fstat(fd, &file) || !S_ISFIFO(file.st_mode)) continue;
        while (!ioctl(fd, FIONREAD, &unread) && unread && pc_now() < deadline) poll(NULL, 0, 1);
    }
}

/* MPI_Abort cannot be called during MPI_Init or MPI_Finalize, and exiting is not enough: MPICH's launcher
 * leaves the other ranks running if it reaps a rank before it sees the rank's socket close. So this sends
 * the launcher what MPI_Abort would, in the PMI-1 wire protocol. */
void pc_abort_mpi_job(int status) {
    const char *launcher = getenv("PMI_FD");
    char command[64];
    int size = snprintf(command, sizeof command, "cmd=abort exitcode=%d\n", status);
    drain_output();
    if (launcher) send(atoi(launcher), command, (size_t)size, MSG_NOSIGNAL);
    _exit(status);
}

static void *watch(void *argument) {
    watchdog *timer = argument;
    struct pollfd cancel = {timer->pipe[0], POLLIN, 0};
    for (double left; !cancel.revents && (left = timer->deadline - pc_now()) > 0;)
        poll(&cancel, 1, (int)ceil(fmin(left, 3600) * 1e3));
    if (!cancel.revents) {
        dprintf(STDERR_FILENO, "%s", timer->text);
        if (timer->status) pc_abort_mpi_job(timer->status);
    }
    close(timer->pipe[0]);
    free(timer);
    return NULL;
}

int pc_watchdog_start(double seconds, const char *text, int status) {
    watchdog *timer = malloc(sizeof *timer + strlen(text) + 1);
    if (!timer || pipe(timer->pipe)) {
        int error = errno;
        free(timer);
        return -error;
    }
    timer->deadline = pc_now() + seconds;
    timer->status = status;
    strcpy(timer->text, text);
    for (int end = 0; end < 2; end++) fcntl(timer->pipe[end], F_SETFD, FD_CLOEXEC);
    pthread_t id;
    int handle = timer->pipe[1], error = pc_spawn(&id, watch, timer);
    if (!error) {
        pthread_detach(id);
        return handle;
    }
    close(timer->pipe[0]);
    close(handle);
    free(timer);
    return -error;
}

#include "engine/probe.h"

#include <math.h>

enum { MOST_POLLED = 256 };
#define LONGEST_SLEEP_SECONDS 2e-3

/* It neither spins nor yields: the caller is often a server thread beside one that computes,
 * and the scheduler gives a core back at once to a thread that slept, but not to one that yielded. */
int pc_probe_wait(pc_transport **transports, pc_waiter *w, int first, double seconds) {
    pc_monitor *monitor = w->monitor;
    double start = pc_now();
    for (bool woken = false;;) {
        struct pollfd fds[MOST_POLLED];
        int fd_count = 0;
        if (pc_monitor_failed(monitor)) return PC_GAVE_UP;
        for (int i = 0; i < monitor->size; i++) {
            int peer = (first + i) % monitor->size;
            pc_transport *transport = transports[peer];
            if (peer == monitor->rank) continue;
            if (transport->arrived(transport, peer)) return peer;
            pc_message message = {.peer = peer, .channel = PC_P2P_CHANNEL};
            int fd = transport->descriptor ? transport->descriptor(transport, &message) : -1;
            if (fd >= 0 && fd_count < MOST_POLLED) fds[fd_count++] = (struct pollfd){fd, POLLIN, 0};
        }
        double now = pc_now(), left = start + seconds - now;
        if (left <= 0) return PC_NO_MESSAGE;
        if (w->idles_often && now - start > LONGEST_SLEEP_SECONDS && w->idle()) return PC_GAVE_UP;
        /* A socket that woke us with no message has been closed, and would wake us for ever. */
        if (fd_count && fd_count == monitor->size - 1 && !woken && left > 1e-3)
            woken = poll(fds, (nfds_t)fd_count, (int)fmin(left * 1e3, w->idles_often ? 2 : 50)) > 0;
        else
            pc_nap(fmin(fmin(w->call_waited + now - start, 16 * LONGEST_SLEEP_SECONDS) / 16 + 1e-6, left));
    }
}

#include "control/peers.h"

#include <errno.h>

#include "base/platform.h"
#include "control/lock.h"

enum { QUEUED_BYTES_LIMIT = 1 << 22 };

bool pc_peer_is_local(const pc_peer *peer) { return peer->address[PC_CONTROL_ROUTE].storage.ss_family == AF_UNIX; }

/* Has this process been stopped for so long that it has missed a heartbeat? */
static bool is_overdue(const pc_endpoint *endpoint, double now) {
    return endpoint->next_heartbeat && now > endpoint->next_heartbeat + endpoint->heartbeat_seconds;
}

/* Sending. */

pc_socket *pc_peer_dial(pc_endpoint *endpoint, int rank, enum pc_route route, int purpose, uint64_t scope) {
    pc_peer *peer = &endpoint->peers[rank];
    int error;
    pc_socket *s = pc_socket_dial(endpoint, &endpoint->job, rank, &peer->address[route], purpose, scope, &error);
    if (!s) return NULL;
    if (purpose == PC_FOR_CONTROL) peer->sender = s;
    if (error || (error = pc_wakeup())) pc_peers_fail_socket(s, error);
    return s;
}

/* Once a frame could not be queued, the peer gets no later frame except PC_CUT. */
void pc_peer_send(pc_endpoint *endpoint, int rank, enum pc_frame_type type, uint64_t monitor, const void *payload,
                  size_t size) {
    pc_peer *peer = &endpoint->peers[rank];
    if (!peer->sender && !peer->gone && !peer->error && peer->address[PC_CONTROL_ROUTE].size)
        peer->error = pc_peer_dial(endpoint, rank, PC_CONTROL_ROUTE, PC_FOR_CONTROL, endpoint->job.id) ? 0 : ENOMEM;
    pc_socket *s = peer->sender;
    if (!s) return;
    if (s->out.size > QUEUED_BYTES_LIMIT) peer->error = ENOBUFS;
    if (peer->error && type != PC_CUT) return;
    if (!pc_socket_queue_frame(s, &(pc_frame){type, (uint32_t)size, monitor}, payload)) peer->error = ENOMEM;
    pc_socket_flush(s);
    if (s->out.size) pc_wakeup();
}

/* Losing a peer. */

void pc_peer_cut_off(pc_endpoint *endpoint, int rank, enum pc_fault_kind kind, int error) {
    pc_peer *peer = &endpoint->peers[rank];
    if (peer->cut_off) return;
    peer->cut_off = true;
    endpoint->handlers->on_peer_lost(endpoint, rank, kind, error);
    if (peer->sender) pc_peer_send(endpoint, rank, PC_CUT, 0, NULL, 0);
}

/* Only a Unix socket can prove a death: a firewall can reset or refuse a TCP connection, but nothing
 * stands between two processes of one host. Even then, a process that was itself stopped may have been
 * cut off without getting PC_CUT, since the peer could not connect to it or had filled its buffer. */
static bool proves_death(const pc_endpoint *endpoint, const pc_peer *peer, int error) {
    if (!pc_peer_is_local(peer)) return false;
    if (error != ECONNRESET && error != ECONNREFUSED && error != EPIPE && error != ENOENT) return false;
    double now = pc_now(), resumed = is_overdue(endpoint, now) ? now : endpoint->resumed;
    return !resumed || (peer->connected && now > resumed + endpoint->heartbeat_seconds);
}

/* The peer's last control socket has failed. */
static void disconnect(pc_endpoint *endpoint, int rank, int error) {
    pc_peer *peer = &endpoint->peers[rank];
    peer->gone = true;
    if (peer->ended) return;
    if ((peer->ended = proves_death(endpoint, peer, error))) {
        if (peer->connected) endpoint->handlers->on_peer_lost(endpoint, rank, PC_DIED, 0);
    } else if (error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH) {
        pc_peer_cut_off(endpoint, rank, PC_SILENT, 0);
    } else if (peer->connected) {
        pc_peer_cut_off(endpoint, rank, PC_DISCONNECTED, error);
    } else if (error == EMFILE || error == ENFILE) {
        endpoint->handlers->on_peer_lost(endpoint, rank, PC_NO_DESCRIPTORS, 0);
    }
}

/* A peer is gone only once its last control socket is, since another may still hold unread frames. But
 * frames may have been lost with a TCP connection, so the peer is then made to close the other too. */
void pc_peers_fail_socket(pc_socket *s, int error) {
    if (!pc_socket_is_control(s)) return pc_socket_fail(s, error);
    pc_endpoint *endpoint = s->endpoint;
    pc_peer *peer = &endpoint->peers[s->rank];
    bool was_open = s->state == PC_OPEN;
    pc_socket_close(s);
    if (peer->sender && peer->sender->state == PC_CLOSED) peer->sender = NULL;
    for (pc_socket *other = pc_sockets; other; other = other->next)
        if (other->endpoint == endpoint && other->rank == s->rank && pc_socket_is_control(other)) {
            if (!peer->sender) peer->sender = other;
            if (was_open && error == EBADMSG) pc_peer_cut_off(endpoint, s->rank, PC_DISCONNECTED, error);
            if (was_open && !pc_peer_is_local(peer)) shutdown(other->connection.fd, SHUT_WR);
            return;
        }
    disconnect(endpoint, s->rank, error);
}

/* Receiving. */

static void add_control_socket(pc_socket *s) {
    pc_peer *peer = &s->endpoint->peers[s->rank];
    peer->connected = true;
    peer->gone = false;
    peer->heard = pc_now();
    if (peer->sender && peer->sender->state != PC_OPEN) { /* our own dial is not done: take over its queue */
        s->out = peer->sender->out;
        peer->sender->out = (pc_bytes){0};
        peer->sender = NULL;
    }
    if (!peer->sender) peer->sender = s;
    if (peer->cut_off) pc_peer_send(s->endpoint, s->rank, PC_CUT, 0, NULL, 0);
    pc_socket_flush(s);
}

static void add_client(pc_socket *s) {
    if (s->endpoint->survey) s->endpoint->on_survey(s, NULL);
    else pc_socket_close(s);
}

static void receive_frame(pc_endpoint *endpoint, int rank, const pc_frame *frame) {
    switch (frame->type) {
    case PC_PING: break;
    case PC_BYE: endpoint->peers[rank].ended = true; break;
    case PC_CUT:
        endpoint->peers[rank].has_cut_us_off = true;
        return pc_peer_cut_off(endpoint, rank, PC_DISCONNECTED, 0);
    default: endpoint->handlers->on_frame(endpoint, rank, frame, frame + 1);
    }
}

static void receive_frames(pc_socket *s) {
    const pc_frame *frame;
    int error;
    if (!pc_socket_is_client(s)) s->endpoint->peers[s->rank].heard = pc_now();
    while (!(error = pc_socket_peek_frame(s, &frame)) && frame) {
        bool surveys = pc_socket_is_client(s) || frame->type == PC_ASK || frame->type == PC_ANSWER;
        if (!surveys) receive_frame(s->endpoint, s->rank, frame);
        else if (s->endpoint->survey) s->endpoint->on_survey(s, frame);
        pc_socket_drop_frame(s);
    }
    if (error) pc_peers_fail_socket(s, error);
}

static void note_refusal(const pc_socket *s, int error) {
    const pc_hello *hello = &s->handshake.proof.hello;
    if (error < PC_ENCRYPT_DIFFERS || s->dialed || hello->purpose != PC_FOR_JOIN) return;
    if (hello->rank < s->endpoint->job.size) s->endpoint->peers[hello->rank].refusal = error;
}

void pc_peers_serve_socket(pc_socket *s) {
    if (s->state == PC_CLOSED) return; /* during the poll */
    do {
        int event = pc_socket_serve(s, &s->endpoint->job);
        if (event == PC_OPENED && pc_socket_is_client(s)) add_client(s);
        else if (event == PC_OPENED) add_control_socket(s);
        else if (event == PC_READ) receive_frames(s);
        else if (event != PC_NO_EVENT) note_refusal(s, event), pc_peers_fail_socket(s, event);
    } while (pc_socket_may_hold_more(s));
}

/* Heartbeats. */

/* After it was stopped, this process is a witness only of peers that it is connected to (see
 * proves_death). So it connects to every rank on this host. */
static void resume(pc_endpoint *endpoint, double now) {
    endpoint->resumed = now;
    for (int rank = 0; rank < endpoint->job.size; rank++)
        if (pc_peer_is_local(&endpoint->peers[rank])) pc_peer_send(endpoint, rank, PC_PING, 0, NULL, 0);
}

void pc_peers_heartbeat(pc_endpoint *endpoint, double now, bool stalled) {
    if (is_overdue(endpoint, now)) resume(endpoint, now);
    endpoint->next_heartbeat = now + endpoint->heartbeat_seconds;
    endpoint->handlers->on_heartbeat(endpoint);
    for (int rank = 0; rank < endpoint->job.size; rank++) {
        pc_peer *peer = &endpoint->peers[rank];
        if (peer->error) pc_peer_cut_off(endpoint, rank, PC_DISCONNECTED, peer->error);
        if (!peer->sender || peer->sender->state != PC_OPEN) continue;
        if (stalled) peer->heard = now;
        if (now - peer->heard > endpoint->job.silence_timeout) pc_peer_cut_off(endpoint, rank, PC_SILENT, 0);
        if (!peer->sender->out.size) pc_peer_send(endpoint, rank, PC_PING, 0, NULL, 0);
    }
}

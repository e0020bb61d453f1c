#include "base/tls.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/bytes.h"
#include "base/openssl.h"
#include "base/platform.h"

enum {
    RECORD_BYTES = 16 << 10,        /* of plain text: the most that TLS allows */
    BATCH_BYTES = 8 * RECORD_BYTES, /* for one system call */
    RECORDS_A_KEY = 1 << 16,        /* RFC 8446 allows AES-GCM 2^24.5, which a long job would pass */
};
static const char IDENTITY[] = "pycollective";

struct pc_tls {
    SSL *ssl;
    int fd;
    uint8_t psk[PC_PSK_BYTES];

    pc_bytes records; /* encrypted, and not yet all sent */
    size_t sent;      /* of those */
    size_t uncounted; /* the bytes of plain text that they hold */
    unsigned records_under_key;

    int socket_error; /* of the last recv: 0, EAGAIN, EPIPE at the stream's end, or another errno */
    int read_error;   /* for good */
    bool drained;
    double patience, stalled, last_look; /* `stalled` is the seconds waited for the rest of a record */
    size_t arrived, taken;               /* of these bytes */
    char incoming[];                     /* BATCH_BYTES, of which a quiet connection touches one page */
};

static SSL_CTX *context;
static BIO_METHOD *socket_method;
static char library[PC_PROBLEM_BYTES];

/* OpenSSL frees its globals at exit, while our threads may still run. Our own handler runs before that one: it
 * lets the calls in progress end, and bars later ones. A forked child may count calls that will never end. */

static _Atomic int calls_in_progress;
static _Atomic bool exiting;

static void leave(void) { calls_in_progress--; }

static bool enter(void) {
    calls_in_progress++;
    if (!exiting) return true;
    leave();
    return false;
}

static void bar_calls(void) {
    exiting = true;
    for (int i = 0; i < 1000 && calls_in_progress; i++) pc_nap(1e-3);
}

static void forget_calls(void) { calls_in_progress = 0; }

/* Not in set_up, which may run under pc_lock: a fork waits for that lock while it holds the list of its handlers. */
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_calls); }

/* What OpenSSL calls. Its own socket BIO would raise SIGPIPE, and make a system call for each record. */

static int on_write(BIO *bio, const char *data, int size) {
    pc_tls *tls = pc_openssl.BIO_get_data(bio);
    return pc_bytes_append(&tls->records, data, (size_t)size) ? size : -1;
}

/* OpenSSL's own read-ahead moves all that it holds to the front for each record, which costs more than decrypting. */
static int on_read(BIO *bio, char *data, int size) {
    pc_tls *tls = pc_openssl.BIO_get_data(bio);
    pc_openssl.BIO_clear_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
    if (tls->taken == tls->arrived) {
        ssize_t got = recv(tls->fd, tls->incoming, BATCH_BYTES, 0);
        if (got <= 0) {
            tls->socket_error = !got ? EPIPE : errno == EINTR ? EAGAIN : errno;
            if (tls->socket_error == EAGAIN) pc_openssl.BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
            return -1;
        }
        tls->taken = 0;
        tls->arrived = (size_t)got;
        tls->stalled = tls->last_look = 0;
    }
    size_t given = pc_min((size_t)size, tls->arrived - tls->taken);
    memcpy(data, tls->incoming + tls->taken, given);
    tls->taken += given;
    return (int)given;
}

static long on_control(BIO *bio, int command, long number, void *pointer) {
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned psk_of_server(SSL *ssl, const char *identity, unsigned char *psk, unsigned room) {
    const pc_tls *tls = pc_openssl.BIO_get_data(pc_openssl.SSL_get_rbio(ssl));
    if (!identity || strcmp(identity, IDENTITY) || room < PC_PSK_BYTES) return 0;
    memcpy(psk, tls->psk, PC_PSK_BYTES);
    return PC_PSK_BYTES;
}

static unsigned psk_of_client(SSL *ssl, const char *hint, char *identity, unsigned identity_room, unsigned char *psk,
                              unsigned room) {
    (void)hint;
    snprintf(identity, identity_room, "%s", IDENTITY);
    return psk_of_server(ssl, identity, psk, room);
}

static int refuse_certificate(int verified, void *chain) {
    (void)verified, (void)chain;
    return 0;
}

/* Sessions. */

static void set_up(void) {
    if (!pc_openssl_load(library)) return;
    const pc_openssl_functions *o = &pc_openssl;
    SSL_CTX *made = o->SSL_CTX_new(o->TLS_method());
    socket_method = o->BIO_meth_new(BIO_TYPE_SOURCE_SINK, IDENTITY);
    bool usable = made && socket_method &&
                  o->SSL_CTX_ctrl(made, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL) &&
                  o->SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") &&
                  o->SSL_CTX_set_num_tickets(made, 0); /* one left unread would turn a close into a reset */
    snprintf(library, sizeof library, "%s%s", o->OpenSSL_version(0), usable ? "" : " offers no TLS 1.3 with AES-GCM");
    o->ERR_clear_error();
    if (!usable) return;
    o->BIO_meth_set_write(socket_method, on_write);
    o->BIO_meth_set_read(socket_method, on_read);
    o->BIO_meth_set_ctrl(socket_method, on_control);
    o->SSL_CTX_set_psk_client_callback(made, psk_of_client);
    o->SSL_CTX_set_psk_server_callback(made, psk_of_server);
    atexit(bar_calls);
    context = made;
}

bool pc_tls_is_available(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    return context;
}

const char *pc_tls_library(void) { return library; }

pc_tls *pc_tls_open(int fd, const uint8_t psk[PC_PSK_BYTES], bool is_client, double patience) {
    pc_tls *tls = malloc(sizeof *tls + BATCH_BYTES);
    if (!tls || !enter()) return free(tls), NULL;
    *tls = (pc_tls){.ssl = pc_openssl.SSL_new(context), .fd = fd, .patience = patience};
    memcpy(tls->psk, psk, PC_PSK_BYTES);
    BIO *bio = tls->ssl ? pc_openssl.BIO_new(socket_method) : NULL;
    if (bio) {
        pc_openssl.BIO_set_data(bio, tls);
        pc_openssl.BIO_set_init(bio, 1);
        pc_openssl.SSL_set_bio(tls->ssl, bio, bio);
        if (is_client) pc_openssl.SSL_set_verify(tls->ssl, SSL_VERIFY_PEER, refuse_certificate);
        (is_client ? pc_openssl.SSL_set_connect_state : pc_openssl.SSL_set_accept_state)(tls->ssl);
    }
    leave();
    if (!bio) pc_tls_free(tls);
    return bio ? tls : NULL;
}

void pc_tls_free(pc_tls *tls) {
    if (!tls) return;
    if (enter()) {
        pc_openssl.SSL_free(tls->ssl);
        leave();
    }
    free(tls->records.data);
    free(tls);
}

/* Returns 0 once the kernel has all the records, or else an errno. */
static int flush(pc_tls *tls) {
    if (!tls->records.size) return 0;
    ssize_t sent = send(tls->fd, tls->records.data + tls->sent, tls->records.size - tls->sent, MSG_NOSIGNAL);
    if (sent < 0) return errno;
    if ((tls->sent += (size_t)sent) < tls->records.size) return EAGAIN;
    tls->sent = tls->records.size = 0;
    return 0;
}

/* Why a call that reads has not succeeded: the socket's error, or else `otherwise`. */
static int cause(pc_tls *tls, int otherwise) {
    if (tls->socket_error != EAGAIN) pc_openssl.ERR_clear_error(); /* Python's ssl module shares this thread's */
    return tls->socket_error ? tls->socket_error : otherwise;
}

int pc_tls_handshake(pc_tls *tls) {
    if (!enter()) return ECONNABORTED;
    tls->socket_error = 0;
    int error = pc_openssl.SSL_do_handshake(tls->ssl) == 1 ? 0 : cause(tls, EACCES);
    if (!error && !pc_openssl.SSL_session_reused(tls->ssl)) error = EACCES; /* so OpenSSL says that the key was used */
    leave();
    tls->drained = error == EAGAIN;
    int unsent = flush(tls); /* a flight is far smaller than an empty socket's buffer */
    if (unsent && (!error || error == EAGAIN)) return unsent == EAGAIN ? ENOBUFS : unsent;
    return error == EPIPE ? ECONNRESET : error;
}

/* Sending. */

static bool seal(pc_tls *tls, const char *text, size_t size) {
    if (++tls->records_under_key % RECORDS_A_KEY == 0 &&
        !pc_openssl.SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED))
        return false;
    tls->uncounted += size;
    return pc_openssl.SSL_write(tls->ssl, text, (int)size) == (int)size;
}

/* Encrypts up to a batch. Short spans share a record, so that a header and its data cost one. */
static bool seal_batch(pc_tls *tls, const struct iovec *spans, size_t count) {
    char joined[RECORD_BYTES];
    size_t held = 0;
    for (const struct iovec *span = spans; span < spans + count; span++)
        for (const char *at = span->iov_base, *end = at + span->iov_len; at < end;) {
            size_t size = pc_min((size_t)(end - at), RECORD_BYTES - held);
            const char *record = size == RECORD_BYTES ? at : (char *)memcpy(joined + held, at, size) - held;
            at += size;
            if ((held += size) < RECORD_BYTES) break;
            if (!seal(tls, record, RECORD_BYTES)) return false;
            if (tls->uncounted >= BATCH_BYTES) return true;
            held = 0;
        }
    return !held || seal(tls, joined, held);
}

static ssize_t fail(int error) {
    errno = error;
    return -1;
}

static size_t total_of(const struct iovec *spans, size_t count) {
    size_t total = 0;
    while (count--) total += spans[count].iov_len;
    return total;
}

ssize_t pc_tls_send(pc_tls *tls, const struct iovec *spans, size_t count) {
    if (tls->read_error && tls->read_error != EPIPE) return fail(tls->read_error);
    if (tls->uncounted > total_of(spans, count)) return fail(EPIPE); /* the caller has abandoned a message */
    if (!tls->uncounted) {
        if (!enter()) return fail(ECONNABORTED);
        bool sealed = seal_batch(tls, spans, count);
        if (!sealed) pc_openssl.ERR_clear_error();
        leave();
        if (!sealed) return fail(tls->read_error = ENOMEM);
    }
    int error = flush(tls);
    if (error) return fail(error);
    size_t counted = tls->uncounted;
    tls->uncounted = 0;
    return (ssize_t)counted;
}

/* Receiving. */

/* A record whose length was raised on its way never ends, unless the sender has more to send: so it is a reader near
 * the end of its data that must not wait for ever. Time counts only while the reader looks, not while it is stopped. */
static bool has_stalled(pc_tls *tls, size_t wanted) {
    if (wanted > 2 * RECORD_BYTES || !pc_openssl.SSL_has_pending(tls->ssl)) return false;
    double now = pc_now();
    if (tls->last_look) tls->stalled += fmin(now - tls->last_look, 0.1);
    tls->last_look = now;
    return tls->stalled > tls->patience;
}

/* Adds to *done until the spans are full, and returns 0; or else returns why it stopped. */
static int fill(pc_tls *tls, const struct iovec *spans, size_t count, size_t *done) {
    for (const struct iovec *span = spans; span < spans + count; span++)
        for (char *at = span->iov_base, *end = at + span->iov_len; at < end;) {
            tls->socket_error = 0;
            int got = pc_openssl.SSL_read(tls->ssl, at, (int)pc_min((size_t)(end - at), RECORD_BYTES));
            if (got <= 0) return cause(tls, EBADMSG);
            at += got;
            *done += (size_t)got;
            if (*done >= 4 * BATCH_BYTES) return 0; /* the caller may have sockets to send on too */
        }
    return 0;
}

ssize_t pc_tls_receive(pc_tls *tls, const struct iovec *spans, size_t count) {
    size_t done = 0;
    if (!tls->read_error) {
        if (!enter()) return fail(ECONNABORTED);
        int error = fill(tls, spans, count, &done);
        if (error == EAGAIN && !done && has_stalled(tls, total_of(spans, count))) error = EBADMSG;
        leave();
        tls->drained = error == EAGAIN;
        if (!tls->drained) tls->read_error = error;
    }
    if (done || tls->read_error == EPIPE) return (ssize_t)done;
    return fail(tls->read_error ? tls->read_error : EAGAIN);
}

bool pc_tls_may_hold_more(const pc_tls *tls) { return !tls->drained; }

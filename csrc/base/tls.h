/* TLS 1.3 on a non-blocking socket, with a pre-shared key and no certificate. OpenSSL does all the cryptography and
 * the records; this file does the socket's system calls for it. A session serves one thread at a time.
 *
 * No close_notify is sent. Everything that we carry states its length, so a stream that is cut short shows. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#define PC_PSK_BYTES 32

typedef struct pc_tls pc_tls;

/* The first call loads OpenSSL. pc_tls_library then gives its version, or else why there is none. */
bool pc_tls_is_available(void);
const char *pc_tls_library(void);

/* Is this how a TLS connection starts, in either direction? */
static inline bool pc_tls_starts_with(uint8_t byte) { return byte == 21 /* an alert */ || byte == 22; }

/* Needs pc_tls_is_available, and returns NULL if memory runs out. `patience` is the seconds to wait for the rest
 * of a record. The socket stays the caller's to close. */
pc_tls *pc_tls_open(int fd, const uint8_t psk[PC_PSK_BYTES], bool is_client, double patience);
void pc_tls_free(pc_tls *tls);

/* Returns 0 when done, EAGAIN to be called again when the socket is readable, EACCES if the other end does not
 * prove the key, or another errno. */
int pc_tls_handshake(pc_tls *tls);

/* As writev. Bytes count as sent only once the kernel has their records, so none waits here for a later call. In
 * return, the next call must start with the bytes that this one did not count. */
ssize_t pc_tls_send(pc_tls *tls, const struct iovec *spans, size_t count);

/* As readv. It fails with EBADMSG, for good, if bytes were changed on their way. */
ssize_t pc_tls_receive(pc_tls *tls, const struct iovec *spans, size_t count);

/* Might it hold received bytes, of which poll cannot tell? It does not once a receive has failed with EAGAIN. */
bool pc_tls_may_hold_more(const pc_tls *tls);

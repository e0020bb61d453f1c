/* The exchange that opens every socket. Both ends prove that they have the job's key; neither sends it.
 *
 *   listener -> dialer   challenge: magic, protocol version, the listener's terms, nonce
 *   dialer -> listener   proof: what the socket is for, the dialer's terms, a second nonce, HMAC of all of that
 *   listener -> dialer   answer: HMAC of the proof, or zeros for a refusal
 *
 * Each message has a fixed size, so nothing is parsed or allocated for an unauthenticated peer. Between hosts the
 * exchange runs inside TLS, unless the job has turned that off. It has an HMAC of its own so that a job on one host,
 * or one that does not encrypt, needs no OpenSSL. */
#pragma once
#include <stdbool.h>

#include "control/sha256.h"

enum pc_purpose {
    PC_FOR_JOIN,
    PC_FOR_CONTROL,
    PC_FOR_SEGMENT,
    PC_FOR_COLLECTIVES,
    PC_FOR_P2P,
    PC_FOR_TRACE,
    PC_FOR_SURVEY, /* its client has no key and gets no answer: the kernel must vouch that it is our own user's */
};

/* An end's terms are a set of these. */
enum {
    PC_ENCRYPTS = 1, /* its setting */
    PC_IS_AFAR = 2,  /* it sees the other end on another host; behind a proxy, only one of them may */
};

typedef struct {
    uint64_t scope; /* the job for a control socket, who dials for a join (0 is a founder), else the communicator */
    int32_t purpose;
    int32_t rank; /* the dialer's, in the job */
} pc_hello;

typedef struct {
    char magic[12];
    uint16_t version, terms;
    uint8_t nonce[16];
} pc_challenge;

typedef struct {
    pc_hello hello;
    int32_t callee; /* the rank that was dialled, so that nobody on the path can lead the socket to another */
    uint32_t terms;
    uint8_t nonce[16];
    uint8_t mac[PC_DIGEST_BYTES];
} pc_proof;

typedef struct {
    pc_challenge challenge;
    pc_proof proof;
    uint8_t answer[PC_DIGEST_BYTES];
} pc_handshake;

/* Derives the pre-shared key of the job's TLS connections. */
void pc_handshake_psk(const uint8_t *key, uint8_t psk[PC_DIGEST_BYTES]);

/* These are in the order of use. Those that return an int give 0 or an errno. */
int pc_handshake_challenge(pc_handshake *handshake);
int pc_handshake_prove(pc_handshake *handshake, const uint8_t *key); /* EPROTO, EPROTONOSUPPORT */
bool pc_handshake_answer(pc_handshake *handshake, const uint8_t *key);
int pc_handshake_confirm(const pc_handshake *handshake, const uint8_t *key); /* EACCES */

#include "control/handshake.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/random.h>
#endif

static const char MAGIC[12] = {'p', 'y', 'c', 'o', 'l', 'l', 'e', 'c', 't', 'i', 'v', 'e'};
enum { PROTOCOL_VERSION = 3 };

/* The two MACs cover prefixes of different lengths, so one cannot be replayed as the other. */
#define PROVED offsetof(pc_handshake, proof.mac)
#define ANSWERED offsetof(pc_handshake, answer)

static bool verify(const pc_handshake *handshake, size_t covered, const uint8_t *key, const uint8_t *mac) {
    uint8_t expected[PC_DIGEST_BYTES];
    volatile uint8_t difference = 0; /* in constant time */
    pc_hmac(key, handshake, covered, expected);
    for (int i = 0; i < PC_DIGEST_BYTES; i++) difference |= expected[i] ^ mac[i];
    return difference == 0;
}

void pc_handshake_psk(const uint8_t *key, uint8_t psk[PC_DIGEST_BYTES]) {
    static const char LABEL[] = "TLS 1.3 external PSK";
    pc_hmac(key, LABEL, sizeof LABEL - 1, psk);
}

int pc_handshake_challenge(pc_handshake *handshake) {
    memcpy(handshake->challenge.magic, MAGIC, sizeof MAGIC);
    handshake->challenge.version = PROTOCOL_VERSION;
    return getentropy(handshake->challenge.nonce, sizeof handshake->challenge.nonce) ? errno : 0;
}

int pc_handshake_prove(pc_handshake *handshake, const uint8_t *key) {
    if (memcmp(handshake->challenge.magic, MAGIC, sizeof MAGIC)) return EPROTO;
    if (handshake->challenge.version != PROTOCOL_VERSION) return EPROTONOSUPPORT;
    if (getentropy(handshake->proof.nonce, sizeof handshake->proof.nonce)) return errno;
    pc_hmac(key, handshake, PROVED, handshake->proof.mac);
    return 0;
}

bool pc_handshake_answer(pc_handshake *handshake, const uint8_t *key) {
    memset(handshake->answer, 0, sizeof handshake->answer);
    if (!verify(handshake, PROVED, key, handshake->proof.mac)) return false;
    pc_hmac(key, handshake, ANSWERED, handshake->answer);
    return true;
}

int pc_handshake_confirm(const pc_handshake *handshake, const uint8_t *key) {
    return verify(handshake, ANSWERED, key, handshake->answer) ? 0 : EACCES;
}

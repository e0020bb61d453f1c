/* A signature is what ranks must agree on in one call, as a list of integers. All are hashed, and the
 * first ones are also kept as varints, for the error message. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    /* While the signature is built, the hash of its integers. pc_monitor_enter mixes in the hashes of
     * all earlier calls and the communicator's id, so equal history hashes mean equal histories. */
    uint64_t history_hash;
    uint16_t size;
    uint8_t cut;     /* some integers did not fit */
    uint8_t refused; /* a pc_cause: if not 0, the rank raised instead, and `bytes` is the message */
    uint8_t bytes[244];
} pc_signature;

static inline uint64_t pc_mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u + 1;
    return hash ^ hash >> 29;
}

static inline void pc_signature_start(pc_signature *s) {
    s->history_hash = s->size = 0;
    s->cut = s->refused = false;
}

/* Appends an integer. */
static inline void pc_sign(pc_signature *s, uint64_t value) {
    s->history_hash = pc_mix(s->history_hash, value);
    if (s->size > sizeof s->bytes - 10) {
        s->cut = true;
        return;
    }
    for (; value >= 128; value >>= 7) s->bytes[s->size++] = (uint8_t)(value | 128);
    s->bytes[s->size++] = (uint8_t)value;
}

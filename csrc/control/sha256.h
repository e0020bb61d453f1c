/* HMAC-SHA-256 (FIPS 180-4, RFC 2104). The control thread cannot call Python's hashlib, and
 * a job that encrypts nothing must not need OpenSSL. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define PC_DIGEST_BYTES 32

void pc_hmac(const uint8_t key[PC_DIGEST_BYTES], const void *data, size_t size,
             uint8_t digest[PC_DIGEST_BYTES]);

/* Loads OpenSSL 1.1.1 or later at run time, so that a build needs none of its headers, and a job on
 * one host none of it. The declarations below are those of its stable binary interface. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef struct ssl_st SSL;
typedef struct ssl_ctx_st SSL_CTX;
typedef struct bio_st BIO;
typedef struct bio_method_st BIO_METHOD;

enum {
    TLS1_3_VERSION = 0x0304,
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123,
    SSL_VERIFY_PEER = 1,
    SSL_KEY_UPDATE_NOT_REQUESTED = 0,
    BIO_TYPE_SOURCE_SINK = 0x0400,
    BIO_CTRL_FLUSH = 11,
    BIO_FLAGS_READ = 1,
    BIO_FLAGS_SHOULD_RETRY = 8,
};

typedef unsigned pc_psk_of_client(SSL *, const char *hint, char *identity, unsigned, unsigned char *psk, unsigned);
typedef unsigned pc_psk_of_server(SSL *, const char *identity, unsigned char *psk, unsigned);

#define PC_OPENSSL_FUNCTIONS(X)                                                    \
    X(const char *, OpenSSL_version, int)                                          \
    X(void, ERR_clear_error, void)                                                 \
    X(BIO_METHOD *, BIO_meth_new, int, const char *)                               \
    X(int, BIO_meth_set_read, BIO_METHOD *, int (*)(BIO *, char *, int))           \
    X(int, BIO_meth_set_write, BIO_METHOD *, int (*)(BIO *, const char *, int))    \
    X(int, BIO_meth_set_ctrl, BIO_METHOD *, long (*)(BIO *, int, long, void *))    \
    X(BIO *, BIO_new, const BIO_METHOD *)                                          \
    X(void, BIO_set_data, BIO *, void *)                                           \
    X(void *, BIO_get_data, BIO *)                                                 \
    X(void, BIO_set_init, BIO *, int)                                              \
    X(void, BIO_set_flags, BIO *, int)                                             \
    X(void, BIO_clear_flags, BIO *, int)                                           \
    X(const void *, TLS_method, void)                                              \
    X(SSL_CTX *, SSL_CTX_new, const void *)                                        \
    X(long, SSL_CTX_ctrl, SSL_CTX *, int, long, void *)                            \
    X(int, SSL_CTX_set_ciphersuites, SSL_CTX *, const char *)                      \
    X(int, SSL_CTX_set_num_tickets, SSL_CTX *, size_t)                             \
    X(void, SSL_set_verify, SSL *, int, int (*)(int, void *))                      \
    X(void, SSL_CTX_set_psk_client_callback, SSL_CTX *, pc_psk_of_client *)        \
    X(void, SSL_CTX_set_psk_server_callback, SSL_CTX *, pc_psk_of_server *)        \
    X(SSL *, SSL_new, SSL_CTX *)                                                   \
    X(void, SSL_free, SSL *)                                                       \
    X(void, SSL_set_bio, SSL *, BIO *, BIO *)                                      \
    X(BIO *, SSL_get_rbio, const SSL *)                                            \
    X(void, SSL_set_connect_state, SSL *)                                          \
    X(void, SSL_set_accept_state, SSL *)                                           \
    X(int, SSL_do_handshake, SSL *)                                                \
    X(int, SSL_session_reused, const SSL *)                                        \
    X(int, SSL_key_update, SSL *, int)                                             \
    X(int, SSL_has_pending, const SSL *)                                           \
    X(int, SSL_read, SSL *, void *, int)                                           \
    X(int, SSL_write, SSL *, const void *, int)

#define PC_OPENSSL_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    PC_OPENSSL_FUNCTIONS(PC_OPENSSL_FIELD)
} pc_openssl_functions;

extern pc_openssl_functions pc_openssl; /* valid once pc_openssl_load has returned true */

/* Names the file of Python's `_ssl` module, whose OpenSSL is tried before the system's. `chosen` is the
 * user's library, which is then the only one tried. Either may be empty. Call it before any load. */
void pc_openssl_locate(const char *python_module, const char *chosen);

/* Call it once. If it finds none, it appends the reasons to `problem`, which has this size. */
enum { PC_PROBLEM_BYTES = 1024 };
bool pc_openssl_load(char *problem);

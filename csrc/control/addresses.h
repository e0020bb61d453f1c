/* Parses socket addresses, and lists those of this host. */
#pragma once
#include <ifaddrs.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/socket.h>

typedef struct {
    struct sockaddr_storage storage;
    socklen_t size;
} pc_address;

/* A rank has two addresses: one for control sockets, and one for the data of the TCP transport. */
enum pc_route { PC_CONTROL_ROUTE, PC_DATA_ROUTE };

/* Parses a numeric IPv4 or IPv6 host; or, with a port of -1, a Unix path of `size` bytes. */
bool pc_address_parse(pc_address *address, const char *host, size_t size, int port);

/* Does a connected socket leave this host? It does unless its peer is at a Unix, a loopback or its own address. */
bool pc_address_is_afar(int fd);

/* Writes an interface's numeric address to `host`, and returns its prefix length. Returns -1 if the
 * interface is down or the address is not IP. */
int pc_interface_describe(const struct ifaddrs *entry, char *host, size_t capacity);

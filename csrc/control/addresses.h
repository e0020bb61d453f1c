/* Socket addresses from text, and this host's own. */
#pragma once
#include <ifaddrs.h>

#include "control/endpoint.h"

/* A numeric IPv4 or IPv6 host; or, with a port of -1, a Unix path of `size` bytes. */
bool pc_address_parse(pc_address *address, const char *host, size_t size, int port);

/* The numeric address of an interface that is up, and its prefix length; else -1. */
int pc_interface_describe(const struct ifaddrs *entry, char *host, size_t capacity);

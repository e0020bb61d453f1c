#include "control/addresses.h"

#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

bool pc_address_parse(pc_address *address, const char *host, size_t size, int port) {
    memset(address, 0, sizeof *address);
    if (port < 0) {
        struct sockaddr_un *local = (struct sockaddr_un *)&address->storage;
        if (size >= sizeof local->sun_path) return false;
        local->sun_family = AF_UNIX;
        memcpy(local->sun_path, host, size);
        address->size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + size);
        return true;
    }
    char service[12];
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *found;
    snprintf(service, sizeof service, "%d", port);
    if (getaddrinfo(host, service, &hints, &found)) return false;
    memcpy(&address->storage, found->ai_addr, address->size = found->ai_addrlen);
    freeaddrinfo(found);
    return true;
}

bool pc_address_is_afar(int fd) {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } own, peer;
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own})) return true;
    if (own.any.sa_family == AF_UNIX) return false;
    if (getpeername(fd, &peer.any, &(socklen_t){sizeof peer})) return true;
    if (own.any.sa_family == AF_INET)
        return ntohl(peer.four.sin_addr.s_addr) >> 24 != 127 && peer.four.sin_addr.s_addr != own.four.sin_addr.s_addr;
    const struct in6_addr *address = &peer.six.sin6_addr;
    return !IN6_IS_ADDR_LOOPBACK(address) && !(IN6_IS_ADDR_V4MAPPED(address) && address->s6_addr[12] == 127) &&
           memcmp(address, &own.six.sin6_addr, sizeof *address);
}

int pc_interface_describe(const struct ifaddrs *entry, char *host, size_t capacity) {
    if (!entry->ifa_addr || !entry->ifa_netmask || !(entry->ifa_flags & IFF_UP)) return -1;
    int family = entry->ifa_addr->sa_family, prefix = 0;
    if (family != AF_INET && family != AF_INET6) return -1;
    bool four = family == AF_INET;
    if (getnameinfo(entry->ifa_addr, four ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6), host,
                    (socklen_t)capacity, NULL, 0, NI_NUMERICHOST))
        return -1;
    const uint8_t *mask = four ? (const uint8_t *)&((struct sockaddr_in *)entry->ifa_netmask)->sin_addr
                               : (const uint8_t *)&((struct sockaddr_in6 *)entry->ifa_netmask)->sin6_addr;
    for (int i = 0; i < (four ? 4 : 16); i++) prefix += __builtin_popcount(mask[i]);
    return prefix;
}

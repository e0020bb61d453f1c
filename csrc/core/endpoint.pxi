# Wraps the endpoint of control/endpoint.h, for the bootstrap's Python code.

cdef extern from "control/addresses.h":
    struct ifaddrs:
        ifaddrs *ifa_next
        char *ifa_name
    int getifaddrs(ifaddrs **first)
    void freeifaddrs(ifaddrs *first)
    bint pc_address_parse(pc_address *address, const char *host, size_t size, int port)
    int pc_interface_describe(const ifaddrs *entry, char *host, size_t capacity)

cdef extern from "control/beacon.h" nogil:
    void pc_beacon_run(pc_endpoint *endpoint, const char *host, const unsigned short *ports, int port_count,
                       uint64_t scope, const char *message, size_t size, int stop)

FOR_JOIN = PC_FOR_JOIN
FOR_SEGMENT = PC_FOR_SEGMENT


def interfaces():
    """Lists (name, address, prefix length) for each address of each interface that is up."""
    cdef ifaddrs *first
    cdef char host[128]
    if getifaddrs(&first):
        raise_errno(errno)
    cdef ifaddrs *entry = first
    found = []
    try:
        while entry:
            prefix = pc_interface_describe(entry, host, sizeof(host))
            if prefix >= 0:
                found.append((os.fsdecode(<bytes>entry.ifa_name), host.decode(), prefix))
            entry = entry.ifa_next
    finally:
        freeifaddrs(first)
    return found


def hmac(bytes key not None, bytes data not None):
    """Computes the handshake's HMAC, so that tests can compare it with hashlib's."""
    cdef uint8_t digest[PC_DIGEST_BYTES]
    assert len(key) == PC_DIGEST_BYTES
    pc_hmac(key, <const char *>data, len(data), digest)
    return (<char *>digest)[:PC_DIGEST_BYTES]


@cython.final
cdef class Endpoint:
    """This process's connection to a job. It closes once its creator and all its engines have released it."""

    cdef pc_endpoint *endpoint
    cdef int holders
    cdef readonly int rank, size
    cdef readonly bint encrypt

    def __cinit__(self, bytes key not None, int rank, int size, double silence_timeout, bint encrypt=True):
        assert len(key) == PC_DIGEST_BYTES and 0 <= rank < size
        self.endpoint = pc_endpoint_open(key, rank, size, silence_timeout, encrypt, &pc_monitor_handlers)
        if not self.endpoint:
            raise MemoryError
        self.rank, self.size, self.encrypt, self.holders = rank, size, encrypt, 1

    @property
    def is_open(self):
        return self.holders > 0

    def release(self):
        self.holders -= 1
        if self.holders == 0:
            with nogil:
                pc_endpoint_close(self.endpoint)
            self.endpoint = NULL

    def start(self, uint64_t job, double beat):
        pc_endpoint_start(self.endpoint, job, beat)

    def locate(self, int rank, address, *, bint data=False):
        """Sets a rank's address: a Unix path as bytes, or (numeric host, port)."""
        cdef pc_address parsed
        host, port = (address, -1) if type(address) is bytes else (address[0].encode(), address[1])
        if not 0 <= rank < self.size or not pc_address_parse(&parsed, host, len(host), port):
            raise ValueError(f"rank {rank} cannot have the address {address!r}")
        pc_endpoint_locate(self.endpoint, rank, PC_DATA_ROUTE if data else PC_CONTROL_ROUTE, &parsed)

    def listen(self, listener):
        """Takes a listening socket over, and returns its descriptor."""
        cdef int fd = listener.detach()
        cdef int error = pc_endpoint_listen(self.endpoint, fd)
        if error:
            raise_errno(error)
        return fd

    def unlisten(self, int fd):
        pc_endpoint_unlisten(self.endpoint, fd)

    def dial(self, int rank, int purpose, uint64_t scope):
        cdef int error = pc_endpoint_dial(self.endpoint, rank, PC_CONTROL_ROUTE, purpose, scope)
        if error:
            raise_errno(error)

    def take(self, int rank, int purpose, uint64_t scope, *, bint dialed):
        """Returns the rank and the `Connection` of an authenticated socket, or None if there is none yet.

        A rank of -1 matches any rank.
        """
        cdef pc_connection native
        cdef int error = pc_endpoint_take(self.endpoint, &rank, purpose, scope, dialed, &native)
        if error == EAGAIN:
            return None
        if error:
            raise_errno(error)
        cdef Connection connection = Connection()
        connection.native = native
        return rank, connection

    def beacon(self, const char *host, bytes ports not None, uint64_t scope, bytes message not None, int stop):
        """Runs control/beacon.h until the descriptor `stop` is readable. `ports` holds native 16-bit numbers."""
        cdef const char *numbers = ports
        cdef const char *data = message
        cdef int count = len(ports) // 2
        cdef size_t size = len(message)
        with nogil:
            pc_beacon_run(self.endpoint, host, <const unsigned short *>numbers, count, scope, data, size, stop)

    def refusal(self, int rank):
        """Returns the code for why a process that has the key could not join as `rank`, or 0."""
        assert 0 <= rank < self.size
        return pc_endpoint_refusal(self.endpoint, rank)

/* The TCP transport. The control thread opens, secures and authenticates each of its sockets on first use. */
#pragma once
#include "control/monitor.h"
#include "transports/transport.h"

/* `near` says that all the peers are within one data centre. */
pc_transport *pc_tcp_open(pc_monitor *monitor, bool loopback, bool near);

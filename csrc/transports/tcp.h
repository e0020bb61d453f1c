/* The TCP transport. The control thread opens, secures and authenticates each of its sockets on first use. */
#pragma once
#include "control/monitor.h"
#include "transports/transport.h"

pc_transport *pc_tcp_open(pc_monitor *monitor, bool loopback);

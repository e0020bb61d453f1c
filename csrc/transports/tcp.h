/* Messages over TCP sockets, which the control thread opens and authenticates on first use. */
#pragma once
#include "control/monitor.h"
#include "transports/transport.h"

pc_link *pc_tcp_open(pc_channel *channel, bool loopback);

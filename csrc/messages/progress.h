/* Moves all transfers on: in a thread that waits, or else in the progress thread. Call these with the lock. */
#pragma once
#include "messages/queues.h"

/* Polls each peer once. Returns whether anything moved. */
bool pc_advance(pc_matcher *matcher);

/* Ends the transfers that can never finish, since their peer has left or the communicator has failed. It is
 * for those who have found no progress for a while. */
void pc_check_peers(pc_matcher *matcher);

/* Has the peer left? It also asks the peer from time to time, once the channel has been quiet for a while. */
bool pc_has_peer_left(pc_matcher *matcher, int peer);

void pc_abort_transfers(pc_matcher *matcher);

/* Starts or wakes the progress thread, if there is work for it. Unless `at_once`, it may take a millisecond. */
void pc_call_progress_thread(pc_matcher *matcher, bool at_once);

/* What the agreement after a failure (_comm/agreement.py) needs of the control plane: which members
 * are dead, which are only out of reach, and messages that still pass on a failed monitor.
 *
 * The agreement is safe only if a rank that has been cut off never counts the rank that cut it off
 * as dead. So a cut is announced to its victim ahead of every later frame, and a death counts only
 * for a witness that cannot have missed such an announcement. peers.c keeps both rules: see
 * pc_peer_cut_off, pc_peer_send and add_control_socket for the first, and proves_death for the second. */
#pragma once
#include "control/monitor.h"

enum pc_health pc_member_health(pc_monitor *monitor, int rank);
void pc_member_cut_off(pc_monitor *monitor, int rank); /* in every communicator that we share with it */

void pc_vote_send(pc_monitor *monitor, int rank, const void *data, size_t size);
pc_vote *pc_vote_receive(pc_monitor *monitor); /* the oldest, for the caller to free; or NULL */

/* What the agreement after a failure (_comm/agreement.py) needs of the control plane: which
 * members are dead, which are only out of reach, and messages that still pass on a failed monitor.
 *
 * The agreement is safe only if a rank that has been cut off never counts the rank that cut it off
 * as dead. So a cut is announced to its victim ahead of every later frame, and a death counts only
 * for a witness that cannot have missed such an announcement. */
#pragma once
#include "control/monitor.h"

enum pc_health pc_member_health(pc_monitor *c, int rank);
void pc_member_cut_off(pc_monitor *c, int rank); /* in all the monitors that we share with it */

void pc_vote_send(pc_monitor *c, int rank, const void *data, size_t size);
pc_vote *pc_vote_receive(pc_monitor *c); /* the oldest, to free(); or NULL */

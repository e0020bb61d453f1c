"""Two levels: the ranks of a team (a host's processes, or a process's threads) combine their data
on a binomial tree, one of them runs another algorithm with the other teams' leaders, and the result
goes back down the tree. The slow links then carry what they would with one rank a team.

It costs that algorithm at p = the number of teams, plus the trees at the price of shared memory. It
keeps rank order if that algorithm does and each team is a run of ranks.

A long allreduce or reduce goes `by_shares` instead: the team's part is a shared-memory collective,
and several of its ranks each take a share across. A long broadcast or allgather ends `by_slots`:
with a shared-memory broadcast, in which the leader copies the data once and not once a level.

Karonis et al., "Exploiting hierarchy in parallel computer networks to optimize collective operation
performance", 2000.
"""

from collections.abc import Sequence

from pycollective._schedules.algorithms import binomial
from pycollective._schedules.schedule import Algorithm, Rounds, Schedule, Step, depth, reverse

Teams = Sequence[Sequence[int]]

# What happens within a team before and after the leaders' part.
COLLECTIVES = {
    "allreduce": ("reduce", "broadcast"),
    "reduce": ("reduce", None),
    "broadcast": (None, "broadcast"),
    "reduce_scatter": ("reduce", "scatter"),
    "allgather": ("gather", "broadcast"),
    "gather": ("gather", None),
    "scatter": (None, "scatter"),
}


def schedule(
    collective: str, between: Algorithm, teams: Teams, rank: int, root: int, by_slots: bool = False
) -> Schedule:
    leaders = [root if root in team else team[0] for team in teams]
    own = next(index for index, team in enumerate(teams) if rank in team)
    team = teams[own]
    outer = between.schedule(own, len(teams), leaders.index(root))
    shares: list[tuple[int, ...]]
    if collective in ("allreduce", "reduce", "broadcast"):
        blocks, shares = outer.blocks, [(block,) for block in range(outer.blocks)]
    else:
        blocks, shares = sum(map(len, teams)), [tuple(members) for members in teams]

    def within(part: str | None) -> Rounds:
        if part is None:
            return []
        whole = part in ("reduce", "broadcast")
        tree = binomial.reduce if whole else binomial.gather
        rounds = tree(team.index(rank), len(team), team.index(leaders[own])).rounds
        rounds = _rename(rounds, team, [range(blocks)] if whole else [(peer,) for peer in team])
        rounds += [[]] * (depth(max(map(len, teams))) - len(rounds))
        return rounds if part in ("reduce", "gather") else reverse(rounds)

    middle = [steps if rank == leaders[own] else [] for steps in outer.rounds]
    before, after = COLLECTIVES[collective]
    rounds = within(before) + _rename(middle, leaders, shares)
    if by_slots and len(team) > 1:
        return Schedule(blocks, rounds, team_root=team.index(leaders[own]))
    return Schedule(blocks, rounds + within(after))


def by_shares(collective: str, between: Algorithm, teams: Teams, rank: int, root: int) -> Schedule:
    """The part between hosts, which the ranks that have one place in their teams run together."""
    own, home = (next(i for i, team in enumerate(teams) if one in team) for one in (rank, root))
    place, owners = teams[own].index(rank), min(map(len, teams))
    outer, rounds = between.schedule(own, len(teams), home), []
    if place < owners:
        blocks = [(block,) for block in range(outer.blocks)]
        rounds = _rename(outer.rounds, [team[place] for team in teams], blocks)
    team_root = teams[home].index(root) if collective == "reduce" and own == home else -1
    return Schedule(outer.blocks, rounds, owners=owners, team_root=team_root)


def _rename(rounds: Rounds, ranks: Sequence[int], blocks: Sequence[Sequence[int]]) -> Rounds:
    return [
        [
            Step(action, ranks[peer], tuple(block for old in olds for block in blocks[old]))
            for action, peer, olds in steps
        ]
        for steps in rounds
    ]

"""Two levels: the ranks of a team (a host's processes, or a process's threads) combine their data
on a binomial tree, one of them runs another algorithm with the other teams' leaders, and the result
goes back down the tree. The slow links then carry what they would with one rank a team.

It costs that algorithm at p = the number of teams, plus the trees at the price of shared memory. It
keeps rank order if that algorithm does and each team is a run of ranks.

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


def schedule(collective: str, between: Algorithm, teams: Teams, rank: int, root: int) -> Schedule:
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
    return Schedule(blocks, within(before) + _rename(middle, leaders, shares) + within(after))


def _rename(rounds: Rounds, ranks: Sequence[int], blocks: Sequence[Sequence[int]]) -> Rounds:
    return [
        [
            Step(action, ranks[peer], tuple(block for old in olds for block in blocks[old]))
            for action, peer, olds in steps
        ]
        for steps in rounds
    ]

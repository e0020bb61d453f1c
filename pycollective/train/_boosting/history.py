"""The trees and losses of a fit so far, for early stopping and for checkpoints."""

from dataclasses import dataclass, field

from pycollective.train._base.arguments import Floats
from pycollective.train._boosting.forest import Tree
from pycollective.train._storage.checkpoint import State


@dataclass
class History:
    baseline: Floats  # the initial score of each output
    trees: list[Tree] = field(default_factory=list)
    # The mean losses, before the first iteration and after each.
    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    comparable: int = 0  # the index of the first loss that was measured on the present rows

    @property
    def iterations(self) -> int:
        return len(self.trees) // len(self.baseline)

    def begin(self, training: float, validation: list[float]) -> None:
        """Records the losses of the trees so far, which may have been fitted to other rows."""
        if self.training[-1:] != [training] or self.validation[-1:] != validation:
            self.training[-1:], self.validation[-1:] = [training], validation
            self.comparable = len(self.validation if validation else self.training) - 1

    def has_stalled(self, validated: bool, patience: int, tol: float) -> bool:
        losses = (self.validation if validated else self.training)[self.comparable :]
        return len(losses) > patience and min(losses[-patience:]) >= losses[-patience - 1] - tol

    def state(self) -> State:
        solver = {"trees": self.trees, "training": self.training, "validation": self.validation}
        return State(self.baseline, self.iterations, self.training[-1], solver)

    @classmethod
    def of(cls, state: State) -> "History":
        trees = state.solver["trees"]
        if trees and len(trees[0][0]) == 4:  # version 1 has no gains, rows or categories
            trees = [[(*node, 0.0, 0, "") for node in tree] for tree in trees]
        return cls(state.x, trees, state.solver["training"], state.solver["validation"])

"""A new kind of value needs only a Kind, as docs/inside.md says."""

import operator

import pycollective as pc
from pycollective._values import kind


def test_a_new_kind_reduces_alone_and_inside_tuples_and_dicts():
    class Interval:
        def __init__(self, low, high):
            self.bounds = low, high

    class Intervals(kind.Kind):
        label, ops = "an interval", ("sum",)

        def claims(self, cls):
            return cls.__name__ == "Interval"

        def combine(self, a, b, op):
            return Interval(*map(operator.add, a.bounds, b.bounds))

    def rank(comm):
        kind.register(Intervals())
        x = Interval(comm.rank, 9 - comm.rank)
        alone, in_dict = comm.allreduce(x), comm.allreduce({"x": x})["x"]
        in_tuple = comm.allreduce(({"n": comm.rank}, x))[1]
        return [result.bounds for result in (alone, in_dict, in_tuple)]

    assert pc.run(rank, 3) == [[(3, 24)] * 3] * 3

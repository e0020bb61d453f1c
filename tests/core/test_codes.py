"""Static tools cannot read _core/codes.py, so the public Literal types repeat its names."""

from typing import get_args

from pycollective._bootstrap.settings import TRANSPORTS
from pycollective._comm import annotations
from pycollective._core import codes


def test_the_literal_types_have_every_name():
    assert {*get_args(annotations.Closed), *get_args(annotations.Mean)} == set(codes.NAMED_OPS)
    assert (None, *get_args(annotations.Compression)) == codes.COMPRESSIONS
    assert get_args(annotations.Transport) == TRANSPORTS

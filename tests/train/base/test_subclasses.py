"""An array with units or a mask is refused on every rank, and not taken for its bare numbers."""

import numpy as np
import pytest
from astropy import units

import pycollective as pc
from pycollective import train

W = np.array([1.0, 2.0])
KINDS = {
    "Quantity.*bare numbers": lambda x: x * units.km,
    "MaskedArray.*filled": lambda x: np.ma.masked_greater(x, 1.5),
}


def squares(w):
    return (w - 1) @ (w - 1), 2 * (w - 1)


CALLS = {
    "initial": lambda x, comm: train.ParameterServer(x, comm),
    "initial in a list": lambda x, comm: train.ParameterServer([x], comm),
    "params": lambda x, comm: train.ParameterAverager([x], comm),
    "x0": lambda x, comm: train.minimize(squares, x, comm),
    "l2": lambda x, comm: train.minimize(squares, W, comm, l2=x),
    "quantiles": lambda x, comm: train.quantiles(x, 0.5, comm),
    "score": lambda x, comm: train.roc_auc([0, 1], x, comm),
    "predicted": lambda x, comm: train.confusion_matrix(W, x, comm),
}


def job(comm):
    for message, wrap in KINDS.items():
        for call in CALLS.values():
            with pytest.raises(TypeError, match=message):
                call(wrap(W) if comm.rank else W.copy(), comm)
    with train.ParameterServer(W, comm) as server:
        for message, wrap in KINDS.items():
            with pytest.raises(TypeError, match=message):
                server.push(wrap(W))
        with pytest.raises(TypeError, match="MaskedArray"):
            server.pull(np.ma.masked_equal([0, 1], 1))
        server.push(W.view(np.recarray))  # which adds no meaning
    return server.close().tolist()


def test_an_argument_on_one_rank_is_refused_on_all():
    assert pc.run(job, 2, timeout=60) == [[3, 6], [3, 6]]


@pytest.mark.parametrize("message", KINDS)
def test_a_loss_or_a_gradient_is_refused(message):
    wrap = KINDS[message]
    for fun in (lambda w: (1.0, wrap(w)), lambda w: (wrap(w[:1]), w)):
        with pytest.raises(TypeError, match=message):
            train.minimize(fun, W, None)

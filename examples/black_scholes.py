"""Black-Scholes prices of ten million call options, each rank pricing its share of them.

pycollective run -n 4 examples/black_scholes.py
"""

import numpy as np
from scipy.special import ndtr

import pycollective as pc

BLOCKS, BLOCK, RATE, VOLATILITY = 100, 100_000, 0.1, 0.2


def read(block):
    """Simulates reading one block of options: spot prices, strikes, and years to expiry."""
    return np.random.default_rng(block).uniform(
        [[50], [50], [0.1]], [[150], [150], [5]], (3, BLOCK)
    )


def price(spot, strike, years):
    spread, discounted = VOLATILITY * np.sqrt(years), strike * np.exp(-RATE * years)
    d = np.log(spot / discounted) / spread + spread / 2
    return spot * ndtr(d) - discounted * ndtr(d - spread)


comm = pc.init()
blocks = range(BLOCKS)[comm.shard(BLOCKS)]
own = np.array([price(*read(block)) for block in blocks]).reshape(-1, BLOCK)

value = comm.allreduce(own.sum())
prices = comm.gather(own, out=np.empty((BLOCKS, BLOCK)) if comm.rank == 0 else None)

if comm.rank == 0:
    assert round(price(42, 40, 0.5), 2) == 4.76  # a textbook case
    assert all(np.allclose(prices[block], price(*read(block))) for block in range(BLOCKS))
    assert np.isclose(value, prices.sum())
    print(f"{prices.size:,} options are worth {value:,.0f}")

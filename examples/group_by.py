"""Column sums and a group-by of a pandas table whose rows are spread over the ranks.

It needs pandas.

pycollective run -n 4 examples/group_by.py
"""

import numpy as np
import pandas as pd

import pycollective as pc

ROWS = 200_000


def read(rows):
    """Simulates reading rows of a file. No rank sees every shop, and some prices are missing."""
    n = np.r_[rows]
    price = np.where(n % 97, 10 + n * 7919 % 9000 / 100, np.nan)
    return pd.DataFrame({"shop": [f"shop {i}" for i in n // 5003], "units": n % 11, "price": price})


comm = pc.init()
table = read(comm.shard(ROWS))

# Dicts are merged by key, so the labels line up whichever of them a rank has.
sums = pd.Series(comm.allreduce(table[["units", "price"]].sum().to_dict()))

# Sums, counts and extremes can be combined. A mean cannot, so it comes last.
parts = table.groupby("shop").agg(
    units=("units", "sum"), total=("price", "sum"), count=("price", "count"), top=("price", "max")
)
shops = pd.DataFrame(comm.allreduce(parts[["units", "total", "count"]].to_dict())).sort_index()
shops["top"] = pd.Series(comm.allreduce(parts["top"].dropna().to_dict(), "max"))
shops["mean"] = shops.pop("total") / shops.pop("count")

if comm.rank == 0:
    whole = read(slice(ROWS))
    pd.testing.assert_series_equal(sums, whole[["units", "price"]].sum())
    expected = whole.groupby("shop").agg(
        units=("units", "sum"), top=("price", "max"), mean=("price", "mean")
    )
    pd.testing.assert_frame_equal(shops, expected, check_names=False)
    print(f"{sums['units']:,.0f} units in {len(shops)} shops\n{shops.head(3)}")

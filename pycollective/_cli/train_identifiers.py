"""Finds the columns of a table that only identify its rows, from which a model learns nothing."""

import re
from typing import Any

import numpy as np

import pycollective as pc
from pycollective.train._reading.columns import NUMBER, TableColumns

ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|idx|index|rownum|rowid|no|nr|serial)|^(row|unnamed: 0|#))$"
    r"|(?i:^id[\W_])|[a-z]I[dD]$|(Row|row_?)[Nn]um(ber)?$"
)
TIME_NAME = re.compile(r"(?i)year|month|week|day|date|time|hour|second|epoch|^ts?$")
NEARLY_ALL = 0.95  # of a column's values are different, allowing for repeated rows
FEW_ROWS = 20  # below this, only its name can show that a column is an identifier
CHANCE_REPEATS = 10  # no quantity avoids this many repeats by luck


def _candidates(comm: pc.Communicator, X: Any, rows: int) -> list[int]:
    """Returns the columns that have room for as many different values as there are rows."""
    if not isinstance(X, np.ndarray):
        return list(range(X.shape[1]))
    whole = ~(X[:100] % 1 > 0).any(axis=0)
    ends = np.array([np.fmax.reduce(X, initial=-np.inf), -np.fmin.reduce(X, initial=np.inf)])
    wide = comm.allreduce(ends, "max").sum(axis=0) + 1 >= NEARLY_ALL * rows
    return list(np.flatnonzero(wide & comm.allreduce(whole, "and")).tolist())


def _numbers_identify(comm: pc.Communicator, name: str, values: Any, rows: int) -> bool:
    own = np.unique(values[~np.isnan(values)])
    most, fractions = comm.allreduce((len(own), int((own % 1).any())))
    if fractions or most < NEARLY_ALL * rows:
        return False
    values = np.unique(np.concatenate(comm.allgather(own)))
    if len(values) < NEARLY_ALL * rows:
        return False
    if ID_NAME.search(name):
        return True
    expected_repeats = rows * (rows - 1) / 2 / float(values[-1] - values[0] + 1)
    return len(values) == rows and expected_repeats >= CHANCE_REPEATS and not TIME_NAME.search(name)


def find(comm: pc.Communicator, X: Any, columns: TableColumns) -> list[Any]:
    """Returns their names, unless that would leave no column. Collective."""
    rows, found = comm.allreduce(len(X)), []
    for i in _candidates(comm, X, rows) if rows > 2 else ():
        name, kind = columns[i], columns.kinds.get(columns[i], NUMBER).type
        if kind == "category":
            enough = rows >= FEW_ROWS or ID_NAME.search(str(name))
            identifies = bool(enough) and len(columns.categories[name]) >= NEARLY_ALL * rows
        else:
            values = X[:, i] if isinstance(X, np.ndarray) else X[name].to_numpy()
            identifies = kind == "number" and _numbers_identify(comm, str(name), values, rows)
        if identifies:
            found.append(name)
    return found if len(found) < len(columns) else []

"""Every public name of pycollective.train has a NumPy-style docstring, whose example runs."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pycollective as pc
from pycollective import train

ESTIMATORS = [name for name in train.__all__ if hasattr(getattr(train, name), "fit")]


def public():
    """Our own functions, classes and methods: those inherited from scikit-learn have its docs."""
    for name in train.__all__:
        yield name, (thing := getattr(train, name))
        for member in dir(thing) if inspect.isclass(thing) else ():
            owner = next(base for base in thing.__mro__ if member in vars(base))
            if member[0] != "_" and owner.__module__.startswith("pycollective"):
                method = inspect.unwrap(getattr(thing, member))
                if method.__module__.startswith("pycollective"):
                    yield f"{name}.{member}", method


PUBLIC = dict(public())


def entries(thing, title):
    """The names in a section, each of which must have a description below it."""
    section = re.search(rf"^{title}\n-+\n(.*?)(\n\n|\Z)", inspect.getdoc(thing), re.M | re.S)
    heads = re.findall(r"^(\S.*)\n    \S", section[1], re.M) if section else []
    return [name.lstrip("*") for head in heads for name in head.split(" : ")[0].split(", ")]


@pytest.fixture(scope="module")
def in_source():
    """The docstrings that a static tool can see."""
    trees = (ast.parse(path.read_bytes()) for path in Path(train.__file__).parent.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {ast.get_docstring(n) for n in nodes if isinstance(n, ast.ClassDef | ast.FunctionDef)}


@pytest.mark.parametrize("name", PUBLIC)
def test_parameters_result_and_errors_are_documented(name, in_source):
    thing = PUBLIC[name]
    signature, text = inspect.signature(thing), inspect.cleandoc(thing.__doc__)
    assert text in in_source and text.partition("\n")[0].endswith(".") and "\n>>> " in text
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    title = "Attributes" if hasattr(thing, "__dataclass_fields__") else "Parameters"
    assert entries(thing, title) == [p.name for p in parameters]
    assert all(p.annotation is not p.empty for p in parameters)
    if inspect.isfunction(thing):
        results = entries(thing, "Returns") + entries(thing, "Yields")
        assert bool(results) == (signature.return_annotation is not None)
        assert entries(thing, "Raises")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_fitted_attributes_are_documented(name):
    X = pd.DataFrame({"a": np.arange(40.0), "b": np.arange(40.0) % 3})
    inner = [train.StandardScaler()] if name == "FitOnSample" else []
    model = getattr(train, name)(*inner).fit(X, X["a"] > 20)
    fitted = {key for key in vars(model) if key.endswith("_") and key[0] != "_"}
    assert set(entries(type(model), "Attributes")) == fitted


def run_examples(_):
    report, runner = [], doctest.DocTestRunner(verbose=False)
    for name, thing in {"train": train, **PUBLIC}.items():
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(thing), {}, name, name, 0)
        assert runner.run(test, out=report.append).attempted, name
    return "".join(report)


def test_the_examples_run():
    (failures,) = pc.run(run_examples, 1, timeout=120)  # since they call pc.init()
    assert not failures, failures

"""Every public name has a docstring in NumPy's style, and its examples run."""

import ast
import doctest
import inspect
import pydoc
import re
import sys
from pathlib import Path

import pytest

import pycollective as pc
from pycollective._comm.communicator import Stats
from pycollective._comm.submit_queue import Future
from pycollective._core import BaseCommunicator
from tests.launch.workers.clusters import cluster_of
from tests.processes import free_address, launcher, run, script

PACKAGE = Path(pc.__file__).parent
COMPILED = [name for name in vars(BaseCommunicator) if not name.startswith("_")]
ENGINES = ("spark", "ray", "dask")
SYSTEMS = ("torch", *ENGINES)


def parse(path):
    return ast.parse(Path(path).read_text())


def definitions(node):
    """The public definitions in a module or class. An overload gives way to what follows it."""
    found = (one for one in node.body if isinstance(one, ast.FunctionDef | ast.ClassDef))
    return {one.name: one for one in found if not one.name.startswith("_")}


def source_of(value):
    """Its definition. A class whose __module__ is set to `pycollective` has to be looked for."""
    paths = (path for path in PACKAGE.rglob("*.py") if "train" not in path.parts)
    if value.__module__ != "pycollective":
        paths = [inspect.getfile(value)]
    pattern = re.compile(rf"^(class|def) {value.__name__}\b", re.MULTILINE)
    (path,) = (path for path in paths if pattern.search(Path(path).read_text()))
    return definitions(parse(path))[value.__name__]


def public():
    """Each public name's definition, read from the source as an editor reads it."""
    names = {"pycollective": parse(pc.__file__)}
    for value in [*(getattr(pc, name) for name in pc.__all__), Future, Stats]:
        names[value.__name__] = source_of(value)
        for base in getattr(value, "__mro__", ()):
            if base.__module__.startswith("pycollective") and base is not BaseCommunicator:
                members = definitions(source_of(base))
                names |= {f"{value.__name__}.{name}": node for name, node in members.items()}
    for name in ("mpi", *SYSTEMS):
        folder = PACKAGE / name
        names[name] = parse(folder / "__init__.py" if folder.is_dir() else f"{folder}.py")
        names |= {f"{name}.{key}": node for key, node in definitions(names[name]).items()}
    return names


PUBLIC = public()
DOCSTRINGS = {name: ast.get_docstring(node) or "" for name, node in PUBLIC.items()}


def sections(docstring):
    _, *parts = re.split(r"^(\w+)\n-+\n", docstring, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def entries(section):
    """The names in a section such as Parameters, each of which must have a description."""
    heads = re.findall(r"^(\S.*?)(?: : .*)?\n    \S", section, re.MULTILINE)
    return [name.lstrip("*") for head in heads for name in head.split(", ")]


def parameters(function):
    given = function.args
    every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [one.arg for one in every if one and one.arg != "self"]


@pytest.mark.parametrize("name", PUBLIC, ids="pc.{}".format)  # pytest-mpi would skip the id "mpi"
def test_a_public_name_is_documented(name):
    node, found = PUBLIC[name], sections(DOCSTRINGS[name])
    assert DOCSTRINGS[name].partition("\n")[0].endswith(".")
    if isinstance(node, ast.Module) or "property" in map(ast.unparse, node.decorator_list):
        return
    assert ">>> " in found["Examples"]
    if isinstance(node, ast.FunctionDef):
        assert entries(found.get("Parameters", "")) == parameters(node)
        assert ("Returns" in found) == (ast.unparse(node.returns) != "None")
        assert "Raises" in found or name == "Communicator.stats"
    elif name == "Stats":
        assert tuple(entries(found["Attributes"])) == Stats._fields
    elif name not in ("Communicator", "Future"):  # which users do not construct
        assert entries(found["Parameters"]) == [*inspect.signature(getattr(pc, name)).parameters]


def test_help_shows_what_an_editor_shows():
    page = pydoc.render_doc(pc.Communicator, renderer=pydoc.plaintext)
    members = [name for name in dir(pc.Communicator) if not name.startswith("_")]
    assert set(COMPILED) < set(members)
    for name in members:
        docstring = DOCSTRINGS[f"Communicator.{name}"]
        assert inspect.getdoc(getattr(pc.Communicator, name)) == docstring
        assert docstring.partition("\n")[0] in page


@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_method_replaces_its_declaration_and_has_its_signature(name):
    method = inspect.getattr_static(pc.Communicator, name)
    assert method is vars(BaseCommunicator)[name] and not inspect.isfunction(method)
    if callable(method):
        real = inspect.signature(method, follow_wrapped=False)
        assert real == inspect.signature(method.__wrapped__)


def examples(system=None, *, in_job):
    """A program that runs the examples for one process, or those that show rank 0 of a job."""
    chosen = {
        name: docstring.replace("127.0.0.1:29400", free_address())
        for name, docstring in DOCSTRINGS.items()
        if doctest.DocTestParser().get_examples(docstring)
        and (name.partition(".")[0] == system if system else name.partition(".")[0] not in SYSTEMS)
        and ("On rank 0 of 2 ranks" in docstring) == in_job
    }
    return (
        len(chosen),
        f"""
        import doctest

        class AnyOutput(doctest.OutputChecker):
            def check_output(self, want, got, flags):
                return True

        if __name__ == "__main__":
            rank = int(os.environ.get("PMI_RANK") or os.environ.get("RANK") or 0)
            runner = doctest.DocTestRunner(AnyOutput() if rank else None)
            for name, docstring in {chosen!r}.items():
                test = doctest.DocTestParser().get_doctest(docstring, {{}}, name, None, 0)
                test.globs["__name__"] = "__main__"
                runner.run(test)
            sys.exit(runner.failures > 0)
    """,
    )


@pytest.mark.parametrize(("start", "least"), [("python", 8), ("mpirun", 30)])
def test_the_examples_run(tmp_path, start, least):
    count, program = examples(in_job=start == "mpirun")
    assert count >= least
    run([*launcher(start, 2), script(tmp_path, program)])


@pytest.mark.heavy
@pytest.mark.timeout(400)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_examples_of_an_engine_run(tmp_path, engine):
    count, program = examples(engine, in_job=False)
    assert count
    with cluster_of(engine) as cluster:
        command = [*cluster.machines[0].prefix, sys.executable, script(tmp_path, program)]
        run(command, cluster.env, timeout=200, cwd=cluster.folder)

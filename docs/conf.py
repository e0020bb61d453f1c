"""Sphinx's settings. `make docs` builds the site into build/docs."""

import importlib
import inspect
import sys
from unittest.mock import Mock, patch

import pycollective

project = "pycollective"
release = pycollective.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"  # it uses the reader's own fonts, and loads nothing from other sites
html_show_copyright = False
myst_heading_anchors = 3  # the same anchors as on GitHub, so that links work in both places
smartquotes = False  # they would turn --option into a dash

autodoc_default_options = {"members": True, "inherited-members": True, "undoc-members": True}
autodoc_member_order = "groupwise"
autodoc_mock_imports = ["dask", "distributed", "pyspark", "ray"]
autodoc_typehints = "none"  # the docstrings give the types
default_role = "py:obj"
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

# Importing pycollective.torch calls into torch, which autodoc's own mocks cannot answer.
with patch.dict(sys.modules, {"torch": Mock(), "pycollective.torch._process_group": Mock()}):
    backend = importlib.import_module("pycollective.torch")
sys.modules[backend.__name__] = backend

# Compiled methods hide the Python declarations that have their signatures and docstrings.
for base in reversed(pycollective.Communicator.__mro__):
    for name, member in list(vars(base).items()):
        if not name.startswith("_") and (inspect.isfunction(member) or type(member) is property):
            setattr(pycollective.Communicator, name, member)


def skip_member(app, what, name, member, skip, options):
    """Leaves out plain fields, which a class's docstring lists, and other libraries' members."""
    if not (callable(member) or inspect.isdatadescriptor(member)):
        return True
    source = getattr(member, "fget", None) or getattr(member, "__objclass__", member)
    module = getattr(source, "__module__", None) or ""
    return skip or module.partition(".")[0] in ("builtins", "sklearn")


def setup(app):
    app.connect("autodoc-skip-member", skip_member)

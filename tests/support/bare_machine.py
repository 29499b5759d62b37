"""A pytest plugin that hides the installed packages which a GPU machine need not have.

What is left is torch, triton and transformers with their dependencies, and `.wheels/`.
"""

import os
import sys
from importlib import metadata
from importlib.machinery import PathFinder

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def _with_dependencies(*names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate()]
    return found


def _hide_the_rest():
    present = _with_dependencies("torch", "triton", "transformers")
    carried = os.environ["PYTHONPATH"].split(os.pathsep)
    for module, owners in metadata.packages_distributions().items():
        is_present = present.intersection(map(canonicalize_name, owners))
        if not is_present and not PathFinder.find_spec(module, carried):
            sys.modules.setdefault(module, None)


_hide_the_rest()

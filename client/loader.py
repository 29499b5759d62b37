"""Installed as `draftwire.py`, which replaces itself with the `draftwire` package.

The server needs its own copy of the package, so that copy wins where both are installed. Python
prefers it to this file by itself, unless the server's install is editable.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_candidates = [
    *(finder.find_spec(__name__, None) for finder in sys.meta_path),
    PathFinder.find_spec(__name__, [str(Path(__file__).with_name("draftwire_client"))]),
]
_spec = next(each for each in _candidates if each and each.submodule_search_locations)
assert _spec.loader
sys.modules[__name__] = _package = module_from_spec(_spec)
_spec.loader.exec_module(_package)

"""The process that runs under the sanitizers. It gets their build of the kernels, and settings."""

import importlib.util
import json
import sys

name = "draftwire_engine.kernels.cpu._native"
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
sys.modules[name] = importlib.util.module_from_spec(spec)  # Before the usual build is imported.
importlib.import_module("tests.fuzz.campaign").run_campaign(**json.loads(sys.argv[2]))

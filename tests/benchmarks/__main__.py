"""Runs the benchmarks: ``python tests/benchmarks [startup] [logs] [overhead] [holders] [search] [placement]``."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

names = sys.argv[1:] or ["startup", "logs", "overhead", "holders", "search", "placement"]
results = [met for name in names for met in importlib.import_module(f"benchmarks.{name}").measure()]
sys.exit(not all(results))

"""Usage: run_pyverbs.py SUITE OUTCOMES [PART_OF_A_NAME]

Unpacks the packaged pyverbs SUITE, runs its cases on the first device, and writes a JSON object
to OUTCOMES that maps each case's name to "passed", "skipped" or "failed".
"""

import faulthandler
import gzip
import importlib
import json
import random
import sys
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path

SECONDS_PER_CASE = 120


def unpack(packaged: Path, package: Path) -> None:
    package.mkdir()
    for source in packaged.glob("*.py"):
        (package / source.name).write_bytes(source.read_bytes())
    for source in packaged.glob("*.py.gz"):
        (package / source.stem).write_bytes(gzip.decompress(source.read_bytes()))


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from flatten(member)
        else:
            yield member


def load(package: Path) -> list[unittest.TestCase]:
    sys.path[:0] = [str(package), str(package.parent)]
    # The cases take their settings from the command line.
    del sys.argv[1:]
    importlib.import_module("args_parser").parser.parse_args()
    module = importlib.import_module(package.name)
    return list(flatten(unittest.defaultTestLoader.loadTestsFromModule(module)))


def run(case: unittest.TestCase) -> str:
    # The name comes first, so that the last line printed tells which case crashed or hung.
    print(case.id(), end=" ", flush=True)
    faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
    # Some cases draw their attributes at random, and skip for some of the draws.
    random.seed(case.id())
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    faulthandler.cancel_dump_traceback_later()

    if not result.wasSuccessful():
        outcome, notes = "failed", result.errors + result.failures
    elif result.skipped:
        outcome, notes = "skipped", result.skipped
    else:
        outcome, notes = "passed", []
    print(outcome, *(note for _, note in notes), flush=True)
    return outcome


def main(suite: str, outcomes: str, wanted: str = "") -> None:
    faulthandler.enable()
    with tempfile.TemporaryDirectory(dir=".") as directory:
        package = Path(directory).resolve() / "tests"
        unpack(Path(suite), package)
        results = {case.id(): run(case) for case in load(package) if wanted in case.id()}
    Path(outcomes).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Fuzzes one target with atheris: `python -m tests.fuzz.run TARGET [libFuzzer flags]`.

An input that fails is saved in found/, where the test suite replays it.
"""

import gc
import inspect
import re
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz import targets

if __name__ == "__main__":
    # `instrument_imports` does not reach through the loader of an editable install.
    for each in gc.get_objects():
        if inspect.isfunction(each) and re.search(r"/tailrace_\w+/(?!.*_pb2)", each.__code__.co_filename):
            atheris.instrument_func(each)
    target = getattr(targets, sys.argv[1])
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(targets.TARGETS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        found = f"-artifact_prefix={Path(__file__).parent}/found/{target.__name__}-"
        atheris.Setup([sys.argv[0], found, *sys.argv[2:], corpus], target)
        atheris.Fuzz()

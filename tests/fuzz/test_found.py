from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS

FOUND = Path(__file__).parent / "found"


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_the_seeds_their_prefixes_and_all_that_fuzzing_found(target):
    inputs = [seed[:length] for seed in TARGETS[target] for length in range(len(seed) + 1)]
    for data in inputs + [path.read_bytes() for path in FOUND.glob(f"{target.__name__}-*")]:
        target(data)

"""`bench neighbours` runs to its tables. Its times are not checked."""

import re

import pytest

from tailrace_tools.bench.null_engine import NULL_ENGINE
from tests.serving import tailrace

pytestmark = pytest.mark.warm_start


def test_it_measures_every_neighbour():
    flags = ["--engine", NULL_ENGINE, "--seconds", 0, "--scale", 0.002]
    result = tailrace("bench", "neighbours", *flags)
    assert result.returncode == 0, result.stderr
    for row in ("nothing", "prompts of 8,000 bytes", "chats of 200 messages", "6 requests", "zmq", "grpc"):
        assert re.search(rf"^ +{row}( +[\d.]+)+ +at most", result.stdout, re.MULTILINE), row

"""A key that does not work is named by its file."""

import re

import pytest
from grpc import StatusCode

from tailrace import LLM, KeyFileError, Monitor, RequestError
from tailrace_rpc.auth.keys import Key, default_key_file, write_key
from tailrace_tools.cli import main
from tests.serving import scripted_flags, serving


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    write_key(Key.generate(), path := tmp_path_factory.mktemp("worker") / "key")
    with serving(*scripted_flags(), "--key-file", path) as server:
        yield server.address


@pytest.mark.parametrize("connect", [LLM.connect, Monitor])
@pytest.mark.parametrize("source", ["default", "variable", "argument"])
def test_the_sdk_names_the_file(address, connect, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_key(Key.generate(), "other.key")
    if source == "variable":
        monkeypatch.setenv("TAILRACE_KEY_FILE", "other.key")
    with pytest.raises(RequestError, match="not this worker's") as caught:
        connect(address, key_file="other.key" if source == "argument" else None)
    assert f"read from {default_key_file() if source == 'default' else tmp_path / 'other.key'})" in str(caught.value)
    assert caught.value.code == StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    "command", ["top", "shutdown", "reset-cache", "init --model m", "bench latency --connect", "generate hi --connect"]
)
def test_every_command_names_the_file(address, command, capsys):
    with pytest.raises(SystemExit, match="1"):
        main([*command.split(), address])
    assert f"not this worker's (the key was read from {default_key_file()})" in capsys.readouterr().err


def test_so_does_a_missing_scope(address, tmp_path):
    write_key(Key.generate().derive(["stats"]), tmp_path / "key")
    with pytest.raises(KeyFileError, match=f"lacks the generate scope.*{re.escape(str(tmp_path))}/key"):
        LLM.connect(address, key_file=tmp_path / "key")

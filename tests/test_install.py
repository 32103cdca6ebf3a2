"""The ways that users install Tailrace, each into an environment outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers import ROOT

UV = str(Path(sys.executable).with_name("uv"))


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def borrow_bytecode(venv):
    """Copies the bytecode of the libraries that this process has loaded, which takes seconds to compile again.

    Python ignores a copy whose source differs in size or time.
    """
    ours = Path(sysconfig.get_path("purelib"))
    theirs = venv / ours.relative_to(sys.prefix)
    for module in list(sys.modules.values()):
        compiled = Path(getattr(module, "__dict__", {}).get("__cached__") or "")
        if compiled.is_relative_to(ours) and compiled.exists():
            copy = theirs / compiled.relative_to(ours)
            if copy.parent.parent.exists() and not copy.exists():  # A few wheels come with bytecode.
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(compiled, copy)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_the_main_job(source, tmp_path, monkeypatch):
    """The wheel is built with a C compiler, and the checkout is installed with none."""
    if source == "wheel":
        run(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        monkeypatch.setenv("CC", "false")
        package = f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    venv = tmp_path / "venv"
    try:
        run(UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
        run(UV, "pip", "install", "--python", venv, package, cwd=tmp_path)
        assert any(venv.rglob("routes/kernels/libportable.so")) == (source == "wheel")
        borrow_bytecode(venv)
        found = run(venv / "bin/python", "-c", "import tailrace.v1 as v1; print(v1.control_pb2.__file__)", cwd=tmp_path)
        assert found.startswith(str(venv))
        reply = run(
            venv / "bin/tailrace", "generate", "--max-tokens", "9", "What is the capital of France?", cwd=tmp_path
        )
        assert "Paris" in reply
    finally:
        shutil.rmtree(venv, ignore_errors=True)

"""Generates the committed stubs from protos/. With --check, fails if they are stale."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
PYTHON_PACKAGE = ROOT / "rpc" / "tailrace_rpc"
# protoc names Python modules after the proto path, wherever the output goes. Only imports and
# module references are rewritten: message names and descriptors keep `tailrace.v1`.
MODULE_PATH = re.compile(r"(?<=from )tailrace(?=\.)|(?<![/\w])tailrace(?=(?:\.internal)?\.v1\.\w+_pb2\b)")


def python_stubs(scratch: Path) -> dict[Path, str]:
    """The path and the text of every stub that should exist. protoc writes its output into `scratch`."""
    plugins = Path(sys.executable).parent
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}"]
    protoc += [f"--plugin={plugins / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    protos = sorted(PROTOS.rglob("*.proto"))
    services = [path for path in protos if re.search(r"^service ", path.read_text(), re.MULTILINE)]
    subprocess.run([*protoc, f"--python_out={scratch}", f"--mypy_out=quiet:{scratch}", *protos], check=True)
    subprocess.run([*protoc, f"--grpc_python_out={scratch}", f"--mypy_grpc_out=quiet:{scratch}", *services], check=True)
    stubs = {PYTHON_PACKAGE / name / "__init__.py": "" for name in ("v1", "internal", "internal/v1")}
    for path in (scratch / "tailrace").rglob("*.py*"):
        target = PYTHON_PACKAGE / path.relative_to(scratch / "tailrace")
        stubs[target] = MODULE_PATH.sub("tailrace_rpc", path.read_text())
    return stubs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if a stub is stale")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as scratch:
        wanted = python_stubs(Path(scratch))
    present = {path for path in PYTHON_PACKAGE.rglob("*_pb2*") if path.suffix != ".pyc"}
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text() != text]
    stale += present - wanted.keys()
    for path in sorted(stale):
        if check:
            print(f"stale: {path.relative_to(ROOT)} (run `make stubs`)")
        elif path in wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(wanted[path])
        else:
            path.unlink()
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())

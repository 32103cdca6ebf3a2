"""The shape of the source tree. The import contracts in pyproject.toml hold its layers."""

import tomllib
from collections import Counter

from tests.helpers import ROOT

MAX_MODULES = 16


def test_no_folder_of_source_has_more_modules_than_a_reader_can_take_in():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"]["packages"]
    modules = Counter(file.parent for package in packages for file in (ROOT / package).rglob("*.py"))
    written = {folder: count for folder, count in modules.items() if folder.name != "v1"}  # The rest is generated.
    assert written and {folder: count for folder, count in written.items() if count > MAX_MODULES} == {}

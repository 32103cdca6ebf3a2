"""Finds the files that a GGUF model's name stands for: a path, `org/repo/file.gguf` or `org/repo:Q4_K_M`."""

import glob
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_HUB_FILE = re.compile(rf"{_REPOSITORY}/(?P<file>.+\.gguf)")
_HUB_TYPE = re.compile(rf"{_REPOSITORY}:(?P<type>[\w-]+)")
_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.gguf$")  # How the name of each part of a split file ends.


def is_gguf(name: str) -> bool:
    """Needs no network. A file counts whatever its name is, if it starts as a GGUF file does."""
    if os.path.isdir(name):
        return False
    if name.endswith(".gguf") or _HUB_TYPE.fullmatch(name):
        return True
    if not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return False
    with open(name, "rb") as file:
        return file.read(4) == b"GGUF"


def find_files(name: str, revision: str | None = None, progress: Any = None) -> list[str]:
    """The file's path, or those of all its parts in order. `progress` is a tqdm class for the download, if any."""
    if not os.path.isfile(name):
        name = _download(name, revision, progress)
    if not (part := _PART.search(name)):
        return [name]
    count = max(int(part["count"]), 1)
    paths = [f"{name[: part.start()]}-{number:05}-of-{part['count']}.gguf" for number in range(1, count + 1)]
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise ValueError(f"it is split into {count} files, and {os.path.basename(missing[0])} is missing")
    return paths


def _download(name: str, revision: str | None, progress: Any) -> str:
    """Returns the path of the file, or of its first part, in the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    if match := _HUB_TYPE.fullmatch(name):
        spellings = {match["type"], match["type"].upper(), match["type"].lower()}
        patterns = [f"*[-._]{each}{end}.gguf" for each in spellings for end in ("", "-?????-of-?????")]
    elif (match := _HUB_FILE.fullmatch(name)) and not os.path.isdir(match["repository"]):
        patterns = [_PART.sub(r"-?????-of-\g<count>.gguf", glob.escape(match["file"]))]
    else:
        raise ValueError(f"there is no file {os.path.abspath(name)}")
    repository = match["repository"]
    folder = snapshot_download(
        repository, revision=revision, allow_patterns=patterns, ignore_patterns="*mmproj*", tqdm_class=progress
    )
    # The folder also holds the files of earlier downloads. An mmproj file is a model's vision tower.
    files = [str(path.relative_to(folder)) for path in Path(folder).rglob("*.gguf") if "mmproj" not in path.name]
    matching = [file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)]
    models = sorted({_PART.sub(r"-00001-of-\g<count>.gguf", file) for file in matching})
    if not models:
        raise ValueError(f"{repository} has no such GGUF file")
    if len(models) > 1:
        raise ValueError(f"it could mean {' or '.join(models)}; name one, as in {repository}/{models[0]}")
    return os.path.join(folder, models[0])

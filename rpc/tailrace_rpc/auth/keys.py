"""Keys and key files.

Each scope has a secret of its own, derived from the root. A key is a set of such secrets, so its
holder can derive a key with fewer scopes, and check credentials for any subset, without ever seeing the root.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tailrace_rpc.errors import KeyFileError

SCOPES = ("admin", "events", "generate", "stats")
KEY_FILE_VARIABLE = "TAILRACE_KEY_FILE"
_FORMAT = "tailrace-key-v1"
_LINE = re.compile(rf"{_FORMAT}:([0-9a-f]{{16}}):([a-z+]+):((?:[0-9a-f]{{64}})+)")

StrPath = str | os.PathLike[str]


def hkdf(secret: bytes, info: str, length: int = 32) -> bytes:
    return HKDF(SHA256(), length, salt=None, info=info.encode()).derive(secret)


def parse_scopes(text: str) -> tuple[str, ...]:
    """Scopes in their canonical order, from a list joined by commas or plus signs."""
    names = set(re.split(r"[\s,+]+", text.strip()))
    if unknown := names - set(SCOPES):
        raise KeyFileError(f"unknown scope {min(unknown)!r}; the scopes are {', '.join(SCOPES)}")
    return tuple(sorted(names))


@dataclass(frozen=True)
class Key:
    """A root key, or one derived from it. All keys of one root have the same id."""

    id: str
    secrets: dict[str, bytes] = field(repr=False)
    root: bytes | None = field(default=None, repr=False)
    path: str = field(default="", repr=False, compare=False)  # The file that it was read from, if any.

    @classmethod
    def from_root(cls, root: bytes) -> "Key":
        by_scope = {scope: hkdf(root, f"tailrace/v1/scope/{scope}") for scope in SCOPES}
        return cls(hkdf(root, "tailrace/v1/key-id", 8).hex(), by_scope, root)

    @classmethod
    def generate(cls) -> "Key":
        return cls.from_root(secrets.token_bytes(32))

    @property
    def scopes(self) -> tuple[str, ...]:
        return tuple(sorted(self.secrets))

    def derive(self, scopes: Iterable[str]) -> "Key":
        wanted = sorted(set(scopes))
        if missing := [scope for scope in wanted if scope not in self.secrets]:
            raise KeyFileError(self.explain(f"the key lacks the {missing[0]} scope; it has {', '.join(self.scopes)}"))
        return Key(self.id, {scope: self.secrets[scope] for scope in wanted}, path=self.path)

    def explain(self, problem: str) -> str:
        """Adds the key's file to a message. The file may be a default that the user has never heard of."""
        return f"{problem} (the key was read from {self.path})" if self.path else problem

    def check_for_worker(self) -> None:
        if self.scopes != SCOPES:
            problem = f"a worker checks every scope, so it needs the root key; this has {', '.join(self.scopes)}"
            raise KeyFileError(self.explain(problem))

    def signing_key(self) -> bytes:
        """The HMAC key for credentials that claim exactly this key's scopes."""
        return hkdf(self._joined(), "tailrace/v1/sign/" + "+".join(self.scopes))

    def to_line(self) -> str:
        if self.root:
            return f"{_FORMAT}:{self.id}:root:{self.root.hex()}"
        return f"{_FORMAT}:{self.id}:{'+'.join(self.scopes)}:{self._joined().hex()}"

    @classmethod
    def from_line(cls, line: str) -> "Key":
        """Errors never quote the line: it may be a secret."""
        match = _LINE.fullmatch(line.strip())
        if not match:
            if version := re.match(r"\s*tailrace-key-v(?!1:)(\d{1,4}):", line):
                raise KeyFileError(f"key format version {version[1]} needs a newer Tailrace")
            raise KeyFileError(f"expected one line of the form {_FORMAT}:ID:SCOPES:SECRET")
        key_id, scopes, secret = match[1], match[2], bytes.fromhex(match[3])
        if scopes == "root":
            key = cls.from_root(secret)
            if key.id != key_id:
                raise KeyFileError("the key is damaged: its secret does not match its id")
            return key
        names = parse_scopes(scopes)
        if "+".join(names) != scopes or len(secret) != 32 * len(names):
            raise KeyFileError("the key is damaged: its secret does not match its scopes")
        return cls(key_id, {name: secret[32 * i : 32 * i + 32] for i, name in enumerate(names)})

    def _joined(self) -> bytes:
        return b"".join(self.secrets[scope] for scope in self.scopes)


def default_key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "tailrace" / "key"


def load_key(path: StrPath | None = None) -> Key:
    """Reads `path`, else $TAILRACE_KEY_FILE, else the user's own key, which is made on first use."""
    if path is None:
        path = os.environ.get(KEY_FILE_VARIABLE) or None
    if path is None:
        path = default_key_file()
        if not path.exists():
            try:
                write_key(Key.generate(), path)
            except KeyFileError:
                if not path.exists():  # If it exists now, another process created it first, and we use that key.
                    raise
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(4096)
        # PowerShell's `>` writes UTF-16, and Notepad adds a byte-order mark.
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        key = Key.from_line(data.decode(encoding, errors="replace"))
        return replace(key, path=os.path.abspath(file.name))
    except OSError as error:
        raise KeyFileError(f"cannot read key file {path}: {error.strerror}") from None
    except KeyFileError as error:
        raise KeyFileError(f"key file {path}: {error}") from None


def write_key(key: Key, path: StrPath) -> None:
    """Creates `path` atomically, with mode 0600, and never over an existing file."""
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=target.parent) as file:
            file.write(key.to_line() + "\n")
            file.flush()
            os.fsync(file.fileno())
            os.link(file.name, target)
    except OSError as error:
        raise KeyFileError(f"cannot create key file {path}: {error.strerror}") from None

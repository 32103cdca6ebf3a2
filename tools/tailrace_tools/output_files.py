"""The files that commands write. No command destroys what a file held, and no two write to one file at once.

A path may also name a stream, such as a pipe, a terminal or /dev/stdout. A stream is only ever appended to.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Self

import click


class OutputFile:
    """Opens and locks `path`, or standard output for None. What the file holds is untouched until `start_afresh`.

    A file that this creates is removed again if the command fails before it has begun to write.
    """

    def __init__(self, path: Path | None) -> None:
        self.name = str(path or "standard output")
        self.path: Path | None = None  # With its symlinks resolved. None for a stream.
        self._remove_if_unused = False
        self._failure: OSError | None = None
        with _naming(self.name):
            if path is None:
                self._descriptor = os.dup(1)
            elif (descriptor := _inherited_descriptor(path)) is not None:
                self._descriptor = os.dup(descriptor)
            elif is_stream(path):
                self._descriptor = os.open(path, os.O_WRONLY)
            else:
                self.path = Path(os.path.realpath(path))
                self._open_and_lock(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind and self.path and self._remove_if_unused:
            self.path.unlink(missing_ok=True)
        with _naming(self.name):
            os.close(self._descriptor)

    def start_afresh(self) -> None:
        """Empties the file, after copying anything that it holds to the first free name of NAME.1, NAME.2 and so on.

        A copy, unlike a rename, leaves the file's lock, owner and links as they are.
        """
        self._remove_if_unused = False
        if self.path and os.fstat(self._descriptor).st_size:
            try:
                kept = _keep_copy(self.path)
            except OSError as error:
                raise click.ClickException(f"cannot keep a copy of the earlier {self.name}: {error.strerror}") from None
            with contextlib.suppress(OSError):  # A closed standard error must not cost the new results.
                click.echo(f"The earlier {self.name} is kept as {kept}.", err=True)
            with _naming(self.name):
                os.ftruncate(self._descriptor, 0)

    def write(self, data: bytes) -> None:
        """Appends with no buffer, so that not even SIGKILL loses what was written."""
        self._remove_if_unused = False
        with _naming(self.name):
            if self._failure:  # The file may end in half a line, which must remain its last.
                raise self._failure
            try:
                unwritten = memoryview(data)
                while unwritten:
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            except OSError as error:
                self._failure = error
                raise

    def truncate(self, size: int) -> None:
        with _naming(self.name):
            os.ftruncate(self._descriptor, size)

    def replace(self, lines: Iterable[bytes]) -> None:
        """Gives the file new contents in one step, so that a crash leaves either the old ones or the new."""
        assert self.path
        with _naming(self.name), _new_file(*tempfile.mkstemp(dir=self.path.parent), like=self.path) as (file, name):
            file.writelines(lines)
            _sync(file)
            _lock(file.fileno(), self.name)
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
            os.replace(name, self.path)
            os.dup2(file.fileno(), self._descriptor, inheritable=False)

    def _open_and_lock(self, path: Path) -> None:
        while True:
            existed = path.exists()
            with contextlib.ExitStack() as undo:
                self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
                undo.callback(os.close, self._descriptor)
                _lock(self._descriptor, self.name)
                opened = os.fstat(self._descriptor)
                # The command that held the lock may have replaced or removed the file since we opened it.
                if path.exists() and os.path.samestat(opened, path.stat()):
                    self._remove_if_unused = not existed and not opened.st_size
                    undo.pop_all()
                    return


def write_file(path: Path, data: bytes) -> None:
    with OutputFile(path) as file:
        file.start_afresh()
        file.write(data)


def is_stream(path: Path) -> bool:
    return _inherited_descriptor(path) is not None or (path.exists() and not (path.is_file() or path.is_dir()))


def check_output_paths(source: Path | None, *paths: Path | None) -> None:
    """Fails if an output path cannot be written, or is the same file as `source` or another output.

    Call it before the model loads, so that a bad path does not cost a whole run. It leaves every file as it was.
    """
    taken = {_identity(source)} if source else set()
    for path in filter(None, paths):
        if _identity(path) in taken and not path.is_char_device():
            raise click.UsageError(f"{path} is named twice, and would be overwritten")
        taken.add(_identity(path))
        with _naming(str(path)):
            try:
                status = path.stat()
            except FileNotFoundError:
                status = None
            if status and is_stream(path):  # Opening a FIFO would block, and closing it would end its reader's input.
                continue
            if status:
                path.open("a").close()
            if not status or status.st_size:  # The folder must take the new file, or the copy of the old one.
                with _naming(f"a copy of {path} in its folder" if status else str(path)):
                    tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # click exits quietly, as `| head` expects.
        raise
    except OSError as error:
        raise click.ClickException(f"cannot write {name}: {error.strerror}") from None


def _identity(path: Path) -> object:
    """Equal for all names of one file, hard links included."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _inherited_descriptor(path: Path) -> int | None:
    """The descriptor that a path such as /dev/stdout stands for. The shell has opened that file, perhaps to append."""
    for _ in range(40):  # The kernel follows no more links either.
        path = Path(os.path.realpath(path.parent), path.name)
        if match := re.fullmatch(rf"/proc/{os.getpid()}/fd/(\d+)", str(path)):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _lock(descriptor: int, name: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise click.ClickException(f"another command is writing to {name}") from None
    except OSError as error:
        # Some cluster file systems have no locks.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


def _keep_copy(path: Path) -> Path:
    for number in itertools.count(1):
        kept = path.with_name(f"{path.name}.{number}")
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(kept, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            break
    with _new_file(descriptor, kept, like=path) as (copy, _), path.open("rb") as original:
        shutil.copyfileobj(original, copy)
        _sync(copy)
    return kept


@contextlib.contextmanager
def _new_file(descriptor: int, name: str | Path, like: Path) -> Iterator[tuple[IO[bytes], str | Path]]:
    """Gives a file that was just created the permissions of `like`, and removes it if the block fails."""
    try:
        with open(descriptor, "wb") as file:
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                shutil.copymode(like, name)
            yield file, name
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())

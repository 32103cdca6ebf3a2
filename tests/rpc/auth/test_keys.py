import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace import KeyFileError
from tailrace_rpc.auth.keys import SCOPES, Key, default_key_file, load_key, write_key

KEY = Key.from_root(bytes(range(32)))


def test_the_default_key_is_made_once_and_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(lambda _: load_key(), range(8)))
    assert all(key == keys[0] and key.scopes == SCOPES for key in keys)
    assert stat.S_IMODE(default_key_file().stat().st_mode) == 0o600
    assert [path.name for path in default_key_file().parent.iterdir()] == ["key"]


def test_the_variable_names_a_file_and_an_argument_beats_it(tmp_path, monkeypatch):
    write_key(KEY, tmp_path / "a")
    write_key(KEY.derive(["stats"]), tmp_path / "b")
    monkeypatch.setenv("TAILRACE_KEY_FILE", str(tmp_path / "a"))
    assert load_key() == KEY
    assert load_key(tmp_path / "b").scopes == ("stats",)


def test_a_key_file_is_never_overwritten(tmp_path):
    write_key(KEY, tmp_path / "key")
    with pytest.raises(KeyFileError, match="File exists"):
        write_key(Key.generate(), tmp_path / "key")
    assert load_key(tmp_path / "key") == KEY


def test_a_derived_key_narrows_and_holds_no_other_secret():
    two = Key.from_line(KEY.derive(["stats", "events"]).to_line())
    assert two.derive(["stats"]) == KEY.derive(["stats"])
    for secret in (KEY.root, KEY.secrets["admin"], KEY.secrets["generate"]):
        assert secret.hex() not in two.to_line()
    with pytest.raises(KeyFileError, match="lacks the admin scope"):
        two.derive(["admin"])
    assert repr(KEY) == f"Key(id='{KEY.id}')"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", "\n  {} \n\n"])
def test_a_key_reads_the_same_however_it_was_saved(tmp_path, encoding, form):
    (tmp_path / "key").write_bytes(form.format(KEY.to_line()).encode(encoding))
    assert load_key(tmp_path / "key") == KEY


def test_a_mounted_secret_works(tmp_path):
    """Kubernetes mounts one as a link to a file that all can read."""
    (tmp_path / "..data").write_text(KEY.to_line())
    (tmp_path / "..data").chmod(0o644)
    (tmp_path / "key").symlink_to("..data")
    assert load_key(tmp_path / "key") == KEY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected one line"),
        (KEY.to_line()[:-2], "expected one line"),
        (KEY.to_line() + "\n" + KEY.to_line(), "expected one line"),
        (KEY.to_line()[:-1] + "0", "does not match its id"),
        (KEY.to_line().replace("root", "events+stats"), "does not match its scopes"),
        (KEY.to_line().replace("root", "all"), "unknown scope 'all'"),
        (KEY.to_line().replace("-v1", "-v2"), "version 2 needs a newer Tailrace"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted(tmp_path, text, cause):
    (tmp_path / "key").write_text(text)
    with pytest.raises(KeyFileError, match=cause) as caught:
        load_key(tmp_path / "key")
    assert str(tmp_path) in str(caught.value) and KEY.root.hex()[:40] not in str(caught.value)


def test_a_named_file_that_is_missing_is_not_made(tmp_path):
    with pytest.raises(KeyFileError, match="No such file"):
        load_key(tmp_path / "key")

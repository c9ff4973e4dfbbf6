import os

import pytest

from kvlab.errors import InputError
from kvlab.files.disk import atomic, remembered


@pytest.mark.parametrize("damage", [lambda _: "", lambda _: "0.75", lambda text: text.replace("0.25", "0.75")])
def test_a_remembered_value_is_made_again_once_its_file_is_damaged(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("KVLAB_CACHE", str(tmp_path))
    assert remembered("yardsticks", "key", lambda: 0.25) == remembered("yardsticks", "key", lambda: 1) == 0.25
    path = tmp_path / "yardsticks/key.json"
    path.write_text(damage(path.read_text()))
    assert remembered("yardsticks", "key", lambda: 0.5) == 0.5


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.parametrize(("private", "modes"), [(True, [0o600, 0o700, 0o600]), (False, [0o666, 0o777, 0o666])])
def test_a_private_file_or_folder_is_closed_to_others_from_its_first_byte(private, modes, tmp_path, open_umask):
    tmp_path.chmod(0o755)
    with atomic(tmp_path / "file", private=private) as draft:
        draft.write_text("secret")
        assert draft.parent.stat().st_mode & 0o777 == (0o700 if private else 0o755)
    with atomic(tmp_path / "folder", private=private) as draft:
        draft.mkdir()
        (draft / "inner").write_text("secret")
    assert [path.stat().st_mode & 0o777 for path in [tmp_path, *sorted(tmp_path.rglob("*"))]] == [0o755, *modes]


@pytest.mark.parametrize(
    ("make", "cause"), [(os.mkfifo, "a pipe"), (lambda path: path.symlink_to("gone"), "a link"), (os.mkdir, "a folder")]
)
def test_a_file_takes_the_place_of_nothing_but_a_file(make, cause, tmp_path):
    make(path := tmp_path / "output")
    before = path.lstat()
    with pytest.raises(InputError, match=cause), atomic(path) as draft:
        draft.write_text("new")
    assert (list(tmp_path.iterdir()), path.lstat()) == ([path], before)

import pytest

from kvlab.files.disk import remembered


@pytest.mark.parametrize("damage", [lambda _: "", lambda _: "0.75", lambda text: text.replace("0.25", "0.75")])
def test_a_remembered_value_is_made_again_once_its_file_is_damaged(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("KVLAB_CACHE", str(tmp_path))
    assert remembered("yardsticks", "key", lambda: 0.25) == remembered("yardsticks", "key", lambda: 1) == 0.25
    path = tmp_path / "yardsticks/key.json"
    path.write_text(damage(path.read_text()))
    assert remembered("yardsticks", "key", lambda: 0.5) == 0.5

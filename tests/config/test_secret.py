from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconn.config.secret import load_secret

SECRET = "0123456789abcdef0123"


def test_engines_that_start_together_make_one_private_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        secrets = set(pool.map(load_secret, [None] * 8))
    assert len(secrets) == 1
    (file,) = (tmp_path / "kvconn").iterdir()
    assert file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n\r\n"])
def test_an_editor_does_not_change_a_secret(tmp_path, encoding, ending):
    file = tmp_path / "secret"
    file.write_bytes((SECRET + ending).encode(encoding))
    assert load_secret(file) == SECRET.encode()


def test_the_secret_in_the_environment_yields_only_to_a_named_file(tmp_path, monkeypatch):
    other_secret = SECRET[::-1]
    file = tmp_path / "secret"
    file.write_text(other_secret)
    monkeypatch.setenv("KVCONN_SECRET", SECRET + "\r\n")
    assert load_secret(None) == SECRET.encode()
    assert load_secret(file) == other_secret.encode()

    monkeypatch.setenv("KVCONN_SECRET", "")
    with pytest.raises(ValueError, match="in KVCONN_SECRET must hold"):
        load_secret(None)


def test_a_missing_or_short_secret_is_refused(tmp_path):
    file = tmp_path / "secret"
    with pytest.raises(ValueError, match="cannot read the secret"):
        load_secret(file)
    file.write_text("short\n")
    with pytest.raises(ValueError, match="16 to 4096 bytes"):
        load_secret(file)

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconn.config.options import Options
from kvconn.config.secret import load_secret

SECRET = "0123456789abcdef0123"


def test_values_as_people_type_them():
    typed = {"backend": " SHM", "lease": "2min", "timeout": "500 ms", "map_gpu": "False"}
    assert Options.parse(typed) == Options("shm", 120, 0.5, False)
    sizes = [Options.parse({"ring_size": s}).ring_size for s in ("4GiB", "1.5 mb", 65536, "1e6")]
    assert sizes == [4 << 30, 1_500_000, 65536, 1_000_000]
    ports = [Options.parse({"ports": p}).ports for p in ("80-82", "80 : 82", "80..82", 80)]
    assert ports == [range(80, 83)] * 3 + [range(80, 81)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Backend": "shm"}, "nearest is 'backend'"),
        ({"time_out": 1}, "nearest is 'timeout'"),
        ({"backend": "rdma"}, "choose one of auto, shm, nccl, tcp"),
        ({"host": "http://a:80"}, "no scheme or port"),
        ({"host": "10.0.0.5:9000"}, "no scheme or port"),
        ({"ports": "9010-9000"}, "9000-9015"),
        ({"ports": "1-70000"}, "1 to 65535"),
        ({"tcp_sockets": 0}, "1 to 64"),
        ({"nccl_peers": 1.5}, "whole number"),
        ({"lease": -1}, "1 to 3600 seconds"),
        ({"lease": "nan"}, "1 to 3600 seconds"),
        ({"timeout": True}, "seconds"),
        ({"ring_size": "64 bananas"}, "64KiB to 4GiB"),
        ({"map_gpu": "maybe"}, "true or false"),
        ({"compress": "zstd"}, "auto, true or false"),
    ],
)
def test_bad_settings_name_the_fix(settings, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(settings)


def test_engines_that_start_together_make_one_private_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(load_secret, [None] * 8))) == 1
    (file,) = (tmp_path / "kvconn").iterdir()
    assert file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n\r\n"])
def test_an_editor_does_not_change_a_secret(tmp_path, encoding, ending):
    (tmp_path / "s").write_bytes((SECRET + ending).encode(encoding))
    assert load_secret(tmp_path / "s") == SECRET.encode()


def test_the_secret_in_the_environment_yields_only_to_a_named_file(tmp_path, monkeypatch):
    (tmp_path / "s").write_text(SECRET[::-1])
    monkeypatch.setenv("KVCONN_SECRET", SECRET + "\r\n")
    assert load_secret(None) == SECRET.encode() == load_secret(tmp_path / "s")[::-1]
    monkeypatch.setenv("KVCONN_SECRET", "")
    with pytest.raises(ValueError, match="in KVCONN_SECRET must hold"):
        load_secret(None)


def test_an_unusable_secret(tmp_path):
    with pytest.raises(ValueError, match="cannot read the secret"):
        load_secret(tmp_path / "s")
    (tmp_path / "s").write_text("short\n")
    with pytest.raises(ValueError, match="16 to 4096 bytes"):
        load_secret(tmp_path / "s")

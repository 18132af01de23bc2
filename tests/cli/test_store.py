"""`kvconn store`, and the URLs that it and the engines take."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from kvconn import cli
from kvconn.config.options import Options
from kvconn.config.urls import without_passwords
from kvconn.store.backends.base import name_of
from tests.helpers import ROOT
from tests.helpers.store.contract import Client
from tests.helpers.store.engines import MLA, Engine, entry_files, prompt, with_codec
from tests.helpers.store.places import PASSWORD, place

ENTRY_BYTES = 128 + 256 * 288  # A header, and one chunk of the cache MLA.


@pytest.fixture
def run(capsys):
    """Return a function that runs a command, which must succeed, and returns its counts."""

    def run(*args):
        assert cli.main(["store", *args, "--json"]) == 0
        counts = json.loads(capsys.readouterr().out)
        assert PASSWORD[:4] not in counts.pop("store")
        return counts

    return run


@pytest.mark.parametrize(
    "kind", ["file", "redis", pytest.param("mooncake", marks=pytest.mark.slow)]
)
def test_stats_verify_and_clear(kind, tmp_path, run, capsys):
    with (
        place(kind, tmp_path) as (options, _),
        Engine([MLA], **options) as engine,
        closing(Client(**options)) as client,
    ):
        url = options["store"]
        engine.save(prompt(512))
        assert run("stats", url) == {"entries": 2, "bytes": 2 * ENTRY_BYTES}
        assert run("verify", url)["damaged"] == 0

        client.put({bytes(32): b"damage"})
        assert cli.main(["store", "verify", url]) == 1
        assert f"{name_of(bytes(32))}: it is cut short" in capsys.readouterr().out
        counts = run("verify", url, "--repair")
        assert counts["damaged"] == 1
        assert counts["deleted"] == 1
        assert engine.load(prompt(512)) == 512

        assert run("clear", url)["deleted"] == 2
        assert run("stats", url) == {"entries": 0, "bytes": 0}
        assert engine.find(prompt(512)) == 0


def test_only_what_kvconn_wrote_is_deleted(start, tmp_path, run):
    url = f"file://{tmp_path}"
    start(MLA).save(prompt(512))
    first, second = entry_files(tmp_path)
    with_codec(first, 9)
    assert run("verify", url, "--repair")["unknown_format"] == 1
    others = [tmp_path / "notes", second.with_suffix(".bak"), second.with_name("kvconn-notes")]
    for file in others:
        file.write_bytes(second.read_bytes())
    assert run("clear", url)["deleted"] == 2
    assert all(file.exists() for file in others)
    assert not second.exists()


def test_a_folder_that_is_no_store_is_left_as_it_is(tmp_path, capsys):
    assert cli.main(["store", "clear", f"file://{tmp_path}"]) == 1
    assert "holds no store" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_importing_the_command_loads_neither_torch_nor_numpy():
    script = "import sys, kvconn.cli.store; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "torch" not in modules
    assert "numpy" not in modules


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        (" FILE:///a b/c%20d#?\n", {"folder": "/a b/c d#?"}),
        ("file://localhost/kv", {"folder": "/kv"}),
        ("redis://cache", {"host": "cache", "port": 6379, "password": None}),
        ("redis://:p@s/s#?@[::1]:7/2", {"host": "::1", "database": 2, "password": "p@s/s#?"}),
        ("rediss://me:p%40@h?ssl_ca_certs=/a%20b", {"user": "me", "password": "p@"}),
        ("mooncake://10.0.0.5?protocol=rdma", {"port": 50051, "settings": {"protocol": "rdma"}}),
    ],
)
def test_urls_as_people_type_them(url, fields):
    location = Options.parse({"store": url}).store
    assert {name: getattr(location, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "/dev/shm/kv"}, "use file:///folder"),
        ({"store": "file://kv"}, "absolute path"),
        ({"store": "rdis://:hunter2@h"}, "use file:///folder"),
        ({"store": "redis://:hunter2@h:99999"}, "give a host"),
        ({"store": "redis://:hunter2"}, "give a host"),
        ({"store": "redis://hunter2@h"}, ":PASSWORD@host"),
        ({"store": "redis://h?password=hunter2"}, "takes nothing"),
        ({"backend": "redis://:hunter2@h"}, "choose one of"),
        ({"backend": "store"}, "needs the option store"),
        ({"store": "redis://h", "store_size": "1GiB"}, "maxmemory"),
        ({"store": "file:///kv", "store_size": 10}, "1MiB to"),
    ],
)
def test_bad_settings_name_the_fix_and_no_password(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        Options.parse(options)
    assert "hunter2" not in str(caught.value)


def test_the_password_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("KVCONN_STORE_PASSWORD", "hunter2\n")
    options = Options.parse({"store": "redis://me@h"})
    assert options.store.password == "hunter2"
    assert "hunter2" not in f"{options} {options.store}"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("{'store': 'redis://:a@'b'@h'}", "{'store': 'redis://***@h'}"),
        ("redis://u:1'x@h?password=hunter2", "redis://***@"),
        ("{'store': 'redis://h:1/2', 'name': 'me@v2'}", None),
        ("@" + "redis://" * 200_000, None),  # A quadratic search would take minutes.
    ],
    ids=range(4),
)
@pytest.mark.timeout(20)
def test_a_line_of_the_log_loses_its_password_and_no_more(line, shown):
    """Where `shown` is None, the line stays as it is."""
    assert without_passwords(line) == (shown or line)

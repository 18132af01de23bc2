import json

import pytest

from kvconn import cli
from kvconn.config.options import Options
from kvconn.config.urls import without_passwords
from kvconn.store.backends.base import name_of
from tests.helpers.store.contract import Client
from tests.helpers.store.engines import MLA, Engine, entry_files, prompt, with_codec
from tests.helpers.store.places import KINDS, PASSWORD, place


def run(capsys, *args):
    status = cli.main(["store", *args, "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert PASSWORD[:4] not in facts.pop("store")
    return status, facts


@pytest.mark.parametrize("kind", KINDS)
def test_stats_verify_and_clear(kind, tmp_path, capsys):
    with place(kind, tmp_path) as (options, _), Engine([MLA], **options) as engine:
        url, size = options["store"], 128 + 256 * 288
        engine.save(prompt(512))
        assert run(capsys, "stats", url) == (0, {"entries": 2, "bytes": 2 * size})
        assert run(capsys, "verify", url)[0] == 0

        client = Client(**options)
        client.put({bytes(32): b"damage"})
        assert cli.main(["store", "verify", url]) == 1
        assert f"{name_of(bytes(32))}: it is cut short" in capsys.readouterr().out
        status, facts = run(capsys, "verify", url, "--repair")
        assert (status, facts["damaged"], facts["deleted"]) == (0, 1, 1)
        assert engine.load(prompt(512)) == 512

        assert run(capsys, "clear", url)[1]["deleted"] == 2
        assert run(capsys, "stats", url) == (0, {"entries": 0, "bytes": 0})
        assert engine.find(prompt(512)) == 0
        client.store.close()


def test_only_what_kvconn_wrote_is_deleted(start, tmp_path, capsys):
    start(MLA).save(prompt(512))
    first, second = entry_files(tmp_path)
    with_codec(first, 9)
    assert run(capsys, "verify", f"file://{tmp_path}", "--repair")[1]["unknown_format"] == 1
    foreign = [tmp_path / "notes", second.with_suffix(".bak"), second.with_name("kvconn-notes")]
    for file in foreign:
        file.write_bytes(second.read_bytes())
    assert run(capsys, "clear", f"file://{tmp_path}")[1]["deleted"] == 2
    assert all(file.exists() for file in foreign) and not second.exists()


def test_a_folder_that_is_no_store_is_left_as_it_is(tmp_path, capsys):
    assert cli.main(["store", "clear", f"file://{tmp_path}"]) == 1
    assert "holds no store" in capsys.readouterr().err and not list(tmp_path.iterdir())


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
    assert options.store.password == "hunter2" and "hunter2" not in f"{options} {options.store}"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("{'store': 'redis://:a@'b'@h'}", "{'store': 'redis://***@h'}"),
        ("redis://u:1'x@h?password=hunter2", "redis://***@"),
        ("{'store': 'redis://h:1/2', 'name': 'me@v2'}", None),
        ("@" + "redis://" * 200_000, None),  # minutes, if the search were quadratic
    ],
    ids=range(4),
)
@pytest.mark.timeout(20)
def test_a_line_of_the_log_loses_its_password_and_no_more(line, shown):
    assert without_passwords(line) == (shown or line)

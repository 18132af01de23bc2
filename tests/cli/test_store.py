"""`kvconn store`, and the URLs that it and the engines take."""

import itertools
import json
import subprocess
import sys
from contextlib import closing

import pytest

from kvconn import cli
from kvconn.store import entry
from kvconn.store.backends.base import name_of
from kvconn.store.backends.file import FileStore
from kvconn.store.backends.sweeper import Sweeper
from tests.helpers import ROOT
from tests.helpers.store.contract import Client
from tests.helpers.store.engines import MLA, Engine, entry_files, flip, prompt, with_codec
from tests.helpers.store.needs import need_cryptography
from tests.helpers.store.places import PASSWORD, place
from tests.helpers.store.sealing import HOUR, Clock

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
    "kind",
    ["file", "redis", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("mooncake", "s3"))],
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


def test_each_tier_is_shown_and_one_that_fails_stops_no_other(start, tmp_path, capsys):
    near, absent, far = (f"file://{tmp_path}/{name}" for name in ("near", "absent", "far"))
    start(MLA, store=near).save(prompt(256))
    start(MLA, store=far).save(prompt(512))
    assert cli.main(["store", "stats", f"{near},{far}"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{near}: 1 entries, {ENTRY_BYTES:,} bytes",
        f"{far}: 2 entries, {2 * ENTRY_BYTES:,} bytes",
    ]

    assert cli.main(["store", "clear", near, absent, far, "--json"]) == 1
    tiers = json.loads(capsys.readouterr().out)["tiers"]
    assert [tier["store"] for tier in tiers] == [near, absent, far]
    assert [tier.get("deleted") for tier in tiers] == [1, None, 2]
    assert "holds no store" in tiers[1]["error"]
    assert not entry_files(tmp_path / "far")


def test_sealed_entries_are_verified_only_with_their_secret(start, tmp_path, run):
    need_cryptography()
    url = f"file://{tmp_path}"
    for name in ("right", "wrong"):
        (tmp_path / name).write_text(name * 10)
    start(MLA, encrypt=True, secret_file=tmp_path / "right").save(prompt(512))
    damaged, intact = entry_files(tmp_path)
    flip(damaged, 1000)
    for flags in [], ["--encrypt"], [f"--secret-file={tmp_path}/wrong"]:
        counts = run("verify", url, "--repair", *flags)
        assert (counts["sealed"], counts["deleted"]) == (2, 0)

    counts = run("verify", url, "--repair", f"--secret-file={tmp_path}/right")
    assert counts["damaged"] == 1
    assert "sealed" not in counts
    assert entry_files(tmp_path) == [intact]


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.slow
def test_repair_removes_expired_entries_without_the_secret(encrypt, tmp_path, run):
    need_cryptography()
    with (
        place("s3", tmp_path) as (options, _),
        closing(Client(**options, encrypt=encrypt)) as client,
    ):
        for key, expires_at in (b"a" * 32, 1), (b"b" * 32, 2**63):
            client.put({key: entry.pack_header(entry.Header(1, key, 0, 0, 0, expires_at))})
        counts = run("verify", options["store"])
        assert (counts["expired"], counts["damaged"], counts["deleted"]) == (1, 0, 0)
        assert run("verify", options["store"], "--repair")["deleted"] == 1
        assert client.get([b"a" * 32]) == [None]
        assert client.find([b"b" * 32]) == [True]


def test_repair_spares_an_entry_that_is_saved_afresh_while_it_reads_the_others(
    start, tmp_path, run, monkeypatch
):
    monkeypatch.setattr(Sweeper, "start", lambda _: None)
    clock = Clock(monkeypatch)
    engine = start(MLA, store_ttl="1h")
    engine.save(prompt(512))
    clock.advance(HOUR)
    get = FileStore.get
    reads = itertools.count(1)

    def save_before_the_second_read(*arguments):
        if next(reads) == 2:
            engine.save(prompt(512))
        return get(*arguments)

    monkeypatch.setattr(FileStore, "get", save_before_the_second_read)
    assert run("verify", f"file://{tmp_path}", "--repair")["expired"] == 1
    assert engine.load(prompt(512)) == 512


def test_a_folder_that_is_no_store_is_left_as_it_is(tmp_path, capsys):
    assert cli.main(["store", "clear", f"file://{tmp_path}"]) == 1
    assert "holds no store" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_importing_the_command_loads_neither_torch_nor_numpy():
    script = "import sys, kvconn.cli.store; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "torch" not in modules
    assert "numpy" not in modules


@pytest.mark.parametrize("before", [["store"], ["doctor"]])
def test_a_misplaced_url_is_refused_without_its_password(before, capsys):
    with pytest.raises(SystemExit):
        cli.main([*before, "redis://:hunter2@127.0.0.1"])
    error = capsys.readouterr().err
    assert "redis://" in error
    assert "hunter2" not in error

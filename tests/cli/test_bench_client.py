"""The parts of `kvconn bench --client` that need no engine."""

import contextlib
import json
import os
import socket
from collections import OrderedDict

import pytest
import torch

from kvconn import cli
from kvconn.cli.bench.client import network, paths, results, shared_weights, targets
from kvconn.cli.bench.client.results import LinkRow, ThroughputRow, TimeRow
from kvconn.cli.bench.client.settings import Link
from kvconn.net.sockets import LOOPBACK

TCP = "tcp 10 Gbit/s"
SENT_BYTES = 8192


def timed(path, first_ms, second_ms, link="shm", part="tokens", **others):
    """Return a row whose KV takes 400 ms at 8 Gbit/s."""
    fields = dict.fromkeys(TimeRow._fields, 1) | {"ways": {}, "counters": {}, "samples_ms": []}
    fields |= {"model": "llama", "part": part, "link": link, "path": path, "tokens": 4096}
    fields |= {"kv_bytes": 400e6, "first_ms": first_ms, "second_ms": second_ms}
    return TimeRow(**fields | others)


def run_with_margin(ms):
    """Return rows that are this far beyond every target's bound."""
    return [
        timed(paths.PLAIN, 80, 86),
        timed(paths.AT_ONCE, 85 + ms, 96 + ms),
        timed(paths.OTHER_ROUTER, 100, 106),
        timed(paths.ROUTER, 90 + ms, 106),
        LinkRow("llama", TCP, 8, "only the KV"),
        timed(paths.PLAIN, 200, 210, TCP),
        timed(paths.AT_ONCE, 210 + ms, 461 + ms, TCP, prefill_ms=100 + ms),
        timed(paths.IN_TURN, 600, 610, TCP, prefill_ms=97),
        ThroughputRow("llama", TCP, paths.AT_ONCE, 8192, round(9700 - 100 * ms), 1, 1),
        ThroughputRow("llama", TCP, paths.IN_TURN, 8192, 10000, 1, 0),
        timed(paths.PLAIN, 20, 26, part="second-turn"),
        timed(paths.AUTO, 22 + ms, 28, part="second-turn", loaded=0),
    ]


@pytest.mark.parametrize(("margin", "verdict"), [(-0.1, "met"), (0.1, "MISSED")])
def test_each_target_turns_at_its_bound(margin, verdict):
    verdicts = [row.verdict for row in targets.judge(run_with_margin(margin))]
    assert verdicts == [verdict] * 8


@pytest.mark.parametrize("flaw", [{"loaded": 0.5}, {"on_link": 0}])
def test_a_quick_answer_meets_no_target_unless_its_kv_crossed_the_link(flaw):
    rows = [timed(paths.PLAIN, 80, 86, TCP), timed(paths.AT_ONCE, 80, 86, TCP, **flaw)]
    (target,) = targets.judge(rows)
    assert target.verdict.startswith("MISSED: ")
    assert not results.are_sound(rows)


def test_saved_rows_are_judged_and_drawn_again(tmp_path, capsys):
    saved = tmp_path / "rows.json"
    chart = tmp_path / "chart.svg"
    results.save(run_with_margin(-1), saved)
    assert cli.main(["bench", "--client", f"--load={saved}", f"--plot={chart}", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["verdict"] for row in rows if "verdict" in row] == ["met"] * 8
    assert "kvconn, tcp 10 Gbit/s" in chart.read_text()
    assert "209 / 460" in chart.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--link=25"], "--link needs --client"),
        (["--client", "--tokens=9"], "leave out --tokens"),
        (["--client", "--option=compres=false"], "compress"),
        (["--client", "--load=x", "--size=64"], "leave out --size"),
        (["--client", f"--load={__file__}"], "is not a file of"),
        (["--fleet", "--plot=chart.svg"], "leave out --plot"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(flags, message, capsys):
    assert cli.main(["bench", *flags]) == 1
    assert message in capsys.readouterr().err


def test_only_weights_of_one_shape_share_memory(monkeypatch):
    monkeypatch.setattr(
        torch.nn.modules.module, "_global_parameter_registration_hooks", OrderedDict()
    )
    monkeypatch.setattr(shared_weights, "_matrices", {})
    shared_weights.Extension().init_worker_extension()
    first, second, wider = (torch.nn.Linear(4, width) for width in (4, 4, 8))
    assert first.weight.data_ptr() == second.weight.data_ptr() != wider.weight.data_ptr()
    assert first.bias.data_ptr() != second.bias.data_ptr()


def bytes_shaped(shaped, port):
    """Send SENT_BYTES from this port, and return how many more the slow link has carried."""
    before = shaped.shaped_bytes()
    with (
        socket.create_server((LOOPBACK, port)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as sender,
    ):
        sender.sendall(bytes(SENT_BYTES))
        client.recv(SENT_BYTES, socket.MSG_WAITALL)
    return shaped.shaped_bytes() - before


@pytest.mark.parametrize("kind", [network.ShapedPorts, network.ShapedLoopback])
def test_a_slow_link_exists_only_in_the_benchmarks_namespace(kind):
    outside = os.readlink("/proc/thread-self/ns/net")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(network.shaped_network())
            shaped = kind()
        except ValueError as error:
            pytest.skip(str(error))
        assert os.readlink("/proc/thread-self/ns/net") != outside
        link = Link("tcp", 0.4)
        shaped.use(link)
        assert shaped.measure(link) < 1.1 * link.gbit
        assert bytes_shaped(shaped, shaped.kv_port) > SENT_BYTES
        others_are_shaped = bytes_shaped(shaped, 0) > SENT_BYTES
        assert others_are_shaped == (kind is network.ShapedLoopback)
    assert os.readlink("/proc/thread-self/ns/net") == outside

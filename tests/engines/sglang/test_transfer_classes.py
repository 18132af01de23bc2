"""kvconn between two of SGLang's real device pools, through the classes that a scheduler calls.

No server runs, so these need none of SGLang's kernels. They use the benchmark's two processes.
"""

import json

import pytest

from kvconn import cli
from kvconn.cli.bench import sglang_handoff as bench
from kvconn.cli.bench.sglang_sides import Backend, Request
from kvconn.cli.bench.shapes import Shape
from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from tests.helpers.sglang import sides

REQUESTS = (
    Request(Shape(layers=3, heads=2, width=256, block_size=16), pages=13),
    Request(Shape(layers=2, heads=4, width=128, block_size=1), pages=301),
    Request(Shape(layers=3, heads=1, width=576, block_size=64, mla=True), pages=7),
)


@pytest.fixture(autouse=True)
def sides_that_import_sglang(monkeypatch):
    monkeypatch.setattr(bench, "SglangPrefiller", sides.Prefiller)
    monkeypatch.setattr(bench, "SglangDecoder", sides.Decoder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"map_gpu": False}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"backend": "tcp", "compress": True}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_exactly_the_pages_of_a_request_arrive(device, options):
    backend = Backend("kvconn", {"KVCONN_OPTIONS": json.dumps(options)})
    with bench.start_pair(device, backend) as pair:
        for request in REQUESTS:
            pair.prepare(request)
            assert not pair.decoder.call("check_and_poison")
            for room, chunks in enumerate((1, 3, 1), 1):
                assert pair.hand_off(room, chunks).exact
        pair.decoder.call("write_beside_the_request")
        assert not pair.hand_off(room + 1).exact


@pytest.mark.slow
def test_the_benchmark_moves_every_byte_with_a_backend_of_sglang(monkeypatch, capsys):
    pytest.importorskip("mooncake")
    monkeypatch.setattr(bench, "BACKENDS", {"mooncake_tcp": bench.BACKENDS["mooncake_tcp"]})
    flags = ["--device=cpu", "--tokens=65", "--repeat=2", "--json"]
    assert cli.main(["bench", "--sglang", "handoff", *flags]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["tokens"], row["bytes"], row["runs"], row["exact"]) == (128, 16 << 20, 2, True)


def test_a_target_is_set_against_the_fastest_exact_row_of_the_peer():
    def row(backend, gbps, exact=True):
        return bench.HandoffRow("llama-8b", backend, 64, 1, 1, 1, gbps, exact)

    ours = [row("kvconn", 10), row("kvconn-tcp", 9)]
    peers = [row("nixl-tcp", 1), row("nixl-tcp, 1 MiB", 2), row("nixl", 50, exact=False)]
    assert [line.split()[:4] for line in bench.verdicts(ours + peers)] == [
        ["met", "kvconn,", "llama-8b:", "5.00"],
        ["missed", "kvconn-tcp,", "llama-8b:", "4.50"],
    ]


@pytest.mark.parametrize("flag", ["--shape=llama-8b-block-outer", "--backend=tcp"])
def test_the_benchmark_refuses_a_flag_that_it_cannot_follow(flag, capsys):
    assert cli.main(["bench", "--sglang", "handoff", flag]) == 1
    assert flag.partition("=")[0] in capsys.readouterr().err

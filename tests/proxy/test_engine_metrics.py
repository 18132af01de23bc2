"""GET /metrics/engines. tests/engines/vllm/test_monitoring.py has it before real engines."""

import asyncio
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvconn.proxy import engine_metrics, exposition
from kvconn.proxy.engine_metrics import PATH, SCRAPED
from tests.helpers.prometheus import assert_valid_page
from tests.helpers.proxy import until

PAGE = r"""# HELP vllm:tokens_total Tokens, with a \\ and a \n.
# TYPE vllm:tokens_total counter
vllm:tokens_total{model_name="a \"b\", {c} url=\"d\" \\ é",engine="0"} 1.5e+06
# HELP vllm:wait_seconds The wait.
# TYPE vllm:wait_seconds histogram
vllm:wait_seconds_bucket{le="1.0"} 1.0
vllm:wait_seconds_bucket{le="+Inf",} 2.0
vllm:wait_seconds_count 2.0
vllm:wait_seconds_sum{} 3.0

# Another comment.
bare{role="its own"} NaN 1700000000000"""


@pytest.fixture(autouse=True)
def no_deadlines(monkeypatch):
    """Keep a slow machine from leaving an engine out."""
    monkeypatch.setattr(engine_metrics, "FETCH_SECONDS", 600)
    monkeypatch.setattr(engine_metrics, "SCRAPE_SECONDS", 600)


async def scrape(rig):
    async with rig.session.get(rig.url + PATH) as reply:
        assert reply.status == 200
        assert reply.content_type == "text/plain"
        return await reply.text()


def samples(page, name):
    families = text_string_to_metric_families(page)
    return [sample for family in families for sample in family.samples if sample.name == name]


def scraped(page):
    return {sample.labels["url"]: sample.value for sample in samples(page, SCRAPED)}


async def test_families_are_merged_and_each_sample_names_its_engine(rig):
    engines = await rig.start(decoders=2)
    for engine in engines:
        engine.metrics = PAGE
    page = await scrape(rig)
    assert_valid_page(page)

    families = list(text_string_to_metric_families(page))
    sizes = [(family.type, len(family.samples)) for family in families]
    assert sizes == [("counter", 3), ("histogram", 12), ("unknown", 3), ("gauge", 3)]
    assert families[0].documentation == "Tokens, with a \\ and a \n."
    own = {"model_name": 'a "b", {c} url="d" \\ é', "engine": "0"}
    roles = zip(engines, ["prefill", "decode", "decode"], strict=True)
    expected = {engine.url: own | {"role": role, "url": engine.url} for engine, role in roles}
    assert {sample.labels["url"]: sample.labels for sample in families[0].samples} == expected
    assert {sample.value for sample in families[0].samples} == {1.5e6}
    assert {sample.labels["exported_role"] for sample in samples(page, "bare")} == {"its own"}
    assert scraped(page) == {engine.url: 1 for engine in engines}


async def test_an_engine_with_both_roles_is_counted_once(rig):
    (engine,) = await rig.start(prefillers=0)
    engine.metrics = "tokens 5"
    await rig.restart(prefill=[engine.url])
    (sample,) = samples(await scrape(rig), "tokens")
    assert sample.labels == {"role": "both", "url": engine.url}


async def test_an_empty_fleet_has_an_empty_page(rig):
    await rig.start(prefillers=0, decoders=0)
    assert await scrape(rig) == ""


@pytest.mark.parametrize("odd", ["# TYPE size gauge\nsize 1", "size 1", "# TYPE size counter"])
async def test_engines_that_disagree_on_a_type_lose_no_sample(rig, odd):
    pages = [odd, '# TYPE size histogram\nsize_bucket{le="+Inf"} 1']
    engines = await rig.start()
    for order in pages, reversed(pages):
        for engine, text in zip(engines, order, strict=True):
            engine.metrics = text
        page = await scrape(rig)
        assert_valid_page(page)
        sent = "\n".join(pages).splitlines()
        merged = samples(page, "size") + samples(page, "size_bucket")
        assert len(merged) == sum(line.startswith("size") for line in sent)


async def test_one_engine_cannot_use_up_the_names_of_the_merged_page(rig):
    odd, good = await rig.start()
    odd.metrics = "".join(f"a{i} 1\n" for i in range(engine_metrics.MAX_TOTAL_FAMILIES))
    good.metrics = "tokens 1"
    assert scraped(await scrape(rig)) == {odd.url: 0, good.url: 1}


async def test_engines_past_the_total_number_of_names_are_left_out(rig, monkeypatch):
    monkeypatch.setattr(engine_metrics, "MAX_TOTAL_FAMILIES", 2)
    for engine in await rig.start(decoders=2):
        engine.metrics = f"only_on_{engine.port} 1"
    assert sorted(scraped(await scrape(rig)).values()) == [0, 1, 1]


@pytest.mark.parametrize(
    "bad",
    [
        pytest.param("<html>", id="not metrics"),
        pytest.param('a{b="c} 1', id="open quote"),
        pytest.param(r'a{b="\t"} 1', id="bad escape"),
        pytest.param('a{b="1",b="2"} 1', id="repeated label"),
        pytest.param('a{__name__="b"} 1', id="second name"),
        pytest.param("a one", id="no number"),
        pytest.param("a 1e999", id="large exponent"),
        pytest.param(f"a -{'9' * 400}", id="many digits"),
        pytest.param(f'a{{b="{"c" * exposition.MAX_LINE_BYTES}"}} 1', id="long line"),
        pytest.param("\n" * exposition.MAX_LINES, id="many lines"),
        pytest.param("".join(f"a{i} 1\n" for i in range(3000)), id="many names"),
        pytest.param(f"#{'a' * 1000}\n" * 9000, id="large"),
    ],
)
async def test_a_bad_page_costs_only_its_own_engine(rig, caplog, bad):
    good, broken = await rig.start()
    good.metrics = "tokens 1"
    broken.metrics = f"tokens 2\n{bad}\n"
    page = await scrape(rig)
    assert scraped(page) == {good.url: 1, broken.url: 0}
    assert [sample.value for sample in samples(page, "tokens")] == [1]
    assert f"{broken.url} was not scraped" in caplog.text


@pytest.mark.parametrize("limit", ["FETCH_SECONDS", "SCRAPE_SECONDS"])
async def test_dead_and_frozen_engines_are_named(rig, monkeypatch, limit):
    monkeypatch.setattr(engine_metrics, limit, 0.5)
    frozen, dead, good = await rig.start(decoders=2)
    await frozen.inject("frozen")
    await dead.inject("dead")

    async def only_the_good_one_is_scraped():  # On a slow machine, it too may miss the deadline.
        return scraped(await scrape(rig)) == {frozen.url: 0, dead.url: 0, good.url: 1}

    await until(only_the_good_one_is_scraped)


async def test_engines_past_the_total_size_are_left_out(rig, monkeypatch):
    monkeypatch.setattr(engine_metrics, "MAX_TOTAL_BYTES", 15_000)
    for engine in await rig.start(decoders=3):
        engine.metrics = "".join(f'a{{i="{i}"}} 1\n' for i in range(100))  # 6 kB, once labelled.
    page = await scrape(rig)
    assert sorted(scraped(page).values()) == [0, 0, 1, 1]
    assert len(samples(page, "a")) == 200


async def test_one_turn_of_the_loop_parses_few_lines_however_many_engines_there_are(
    rig, monkeypatch
):
    for engine in await rig.start(decoders=19):
        engine.metrics = "".join(f'a{{i="{i}"}} 1\n' for i in range(1000))
    lines_by_turn = [0]
    read_line = exposition._Parser.read_line

    def count_line(parser, line):
        lines_by_turn[-1] += 1
        read_line(parser, line)

    monkeypatch.setattr(exposition._Parser, "read_line", count_line)
    scraping = asyncio.create_task(scrape(rig))
    while not scraping.done():
        lines_by_turn.append(0)
        await asyncio.sleep(0)
    assert sum(lines_by_turn) == 20_000
    assert max(lines_by_turn) <= 2 * exposition.SLICE_LINES


async def test_scrapes_are_limited_and_one_that_is_not_read_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(engine_metrics, "MAX_SCRAPES", 1)
    monkeypatch.setattr(engine_metrics, "SEND_SECONDS", 0.5)
    (engine,) = await rig.start(prefillers=0)
    engine.metrics = "".join(f'a{{i="{i:010000}"}} 1\n' for i in range(800))
    asked = asyncio.Event()
    may_answer = asyncio.Event()
    fetch = engine_metrics._Scrape._fetch

    async def held_fetch(*arguments):
        asked.set()
        await may_answer.wait()
        await fetch(*arguments)

    monkeypatch.setattr(engine_metrics._Scrape, "_fetch", held_fetch)

    async def is_served():
        async with rig.session.get(rig.url + PATH) as reply:
            return reply.status == 200

    with socket.create_connection(("127.0.0.1", rig.settings.port)) as never_reads:
        never_reads.sendall(f"GET {PATH} HTTP/1.1\r\nHost: h\r\n\r\n".encode())
        await until(asked.is_set)
        async with rig.session.get(rig.url + PATH) as reply:
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        may_answer.set()
        await until(is_served)

"""kvconn's targets for what a client sees, judged on the rows of a run."""

from collections.abc import Iterator, Mapping, Sequence

from kvconn.cli.bench.client import paths
from kvconn.cli.bench.client.results import (
    LinkRow,
    Row,
    TargetRow,
    ThroughputRow,
    TimeRow,
    flaw,
    of_kind,
)
from kvconn.cli.bench.client.settings import SECOND_TURN, SHM, TOKENS

MET = "met"
MISSED = "MISSED"

# Against one plain engine, a token may be later by the larger of these ms and this share.
FIRST_TOKEN = (5, 0.05)
SECOND_TOKEN_ON_SHM = (10, 0.01)
SECOND_TURN_TOKEN = (0, 0.1)
# Over tcp, the second token may be later than the link's limit by the sum of the two.
SECOND_TOKEN_ON_TCP = (10, 0.1)
ROUTER_OVERHEAD = 0.5  # Of the other installation's.
MIN_THROUGHPUT_PERCENT = 97


def judge(rows: Sequence[Row]) -> list[TargetRow]:
    """Return a verdict for each target whose rows are all there."""
    gbit = {(row.model, row.link): row.plain_sockets_gbit for row in of_kind(rows, LinkRow)}
    verdicts: list[TargetRow] = []
    for (model, part, link, _), times in grouped(rows).items():
        if paths.PLAIN not in times:
            continue
        if part == TOKENS:
            verdicts += _judge_tokens(times, gbit.get((model, link)))
            verdicts += _judge_router(times)
        elif part == SECOND_TURN and paths.AUTO in times:
            auto = times[paths.AUTO]
            bound = _within(times[paths.PLAIN].first_ms, SECOND_TURN_TOKEN)
            verdicts.append(_at_most("second turn with auto", auto, auto.first_ms, bound))
    verdicts += _judge_throughput(of_kind(rows, ThroughputRow))
    return sorted(verdicts, key=lambda verdict: verdict.target)


def grouped(rows: Sequence[Row]) -> dict[tuple[str, str, str, int], dict[str, TimeRow]]:
    """Return the rows that were measured together, by model, part, link and size, then by path."""
    groups: dict[tuple[str, str, str, int], dict[str, TimeRow]] = {}
    for row in of_kind(rows, TimeRow):
        groups.setdefault((row.model, row.part, row.link, row.tokens), {})[row.path] = row
    return groups


def second_token_limit(plain: TimeRow, gbit: float) -> float:
    """Return the longer of the prefill and the KV's time on a link, plus one decode step, in ms."""
    link_ms = plain.kv_bytes * 8 / gbit / 1e6
    step_ms = plain.second_ms - plain.first_ms
    return max(plain.first_ms, link_ms) + step_ms


def _judge_tokens(times: Mapping[str, TimeRow], gbit: float | None) -> Iterator[TargetRow]:
    plain = times[paths.PLAIN]
    ours = times.get(paths.AT_ONCE)
    if not ours:
        return
    yield _at_most("first token", ours, ours.first_ms, _within(plain.first_ms, FIRST_TOKEN))
    if ours.link == SHM.name:
        bound = _within(plain.second_ms, SECOND_TOKEN_ON_SHM)
        yield _at_most("second token", ours, ours.second_ms, bound)
        return
    if gbit:
        ms, share = SECOND_TOKEN_ON_TCP
        bound = second_token_limit(plain, gbit) * (1 + share) + ms
        yield _at_most("second token", ours, ours.second_ms, bound)
    in_turn = times.get(paths.IN_TURN)
    if in_turn and ours.prefill_ms:
        speed = in_turn.prefill_ms / ours.prefill_ms
        yield _while_streaming("prefill speed, streaming", ours, in_turn, speed)


def _judge_router(times: Mapping[str, TimeRow]) -> Iterator[TargetRow]:
    ours = times.get(paths.ROUTER)
    other = times.get(paths.OTHER_ROUTER)
    if ours and other:
        plain_ms = times[paths.PLAIN].first_ms
        bound = plain_ms + ROUTER_OVERHEAD * (other.first_ms - plain_ms)
        verdict = _at_most("first token, vllm-router", ours, ours.first_ms, bound)
        yield verdict._replace(verdict=f"{MISSED}: {flaw(other)}") if flaw(other) else verdict


def _judge_throughput(rows: Sequence[ThroughputRow]) -> Iterator[TargetRow]:
    by_path = {(row.model, row.link, row.path): row for row in rows}
    for (model, link, path), ours in by_path.items():
        in_turn = by_path.get((model, link, paths.IN_TURN))
        if path == paths.AT_ONCE and in_turn:
            speed = ours.tokens_per_s / in_turn.tokens_per_s
            yield _while_streaming("prefill throughput, streaming", ours, in_turn, speed)


def _within(plain_ms: float, margin: tuple[float, float]) -> float:
    ms, share = margin
    return plain_ms + max(ms, share * plain_ms)


def _at_most(target: str, row: TimeRow, ms: float, bound: float) -> TargetRow:
    verdict = _verdict(ms <= bound, flaw(row))
    return TargetRow(row.model, target, row.link, row.tokens, ms, round(bound, 2), "ms", verdict)


def _while_streaming(
    target: str,
    ours: TimeRow | ThroughputRow,
    in_turn: TimeRow | ThroughputRow,
    speed: float,
) -> TargetRow:
    percent = round(100 * speed, 2)
    bound = MIN_THROUGHPUT_PERCENT
    verdict = _verdict(percent >= bound, flaw(ours) or flaw(in_turn))
    if not ours.streamed:
        verdict += " (nothing was streamed)"
    return TargetRow(ours.model, target, ours.link, ours.tokens, percent, bound, "%", verdict)


def _verdict(is_within: bool, why_void: str) -> str:
    if why_void:
        return f"{MISSED}: {why_void}"
    return MET if is_within else MISSED

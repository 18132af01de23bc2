import pytest

from kvconn.config.options import Options


def test_values_as_people_type_them():
    typed = {"backend": " SHM", "lease": "2min", "timeout": "500 ms", "map_gpu": "False"}
    assert Options.parse(typed) == Options(backend="shm", lease=120, timeout=0.5, map_gpu=False)


@pytest.mark.parametrize(
    ("typed", "size"),
    [("4GiB", 4 << 30), ("1.5 mb", 1_500_000), (65536, 65536), ("1e6", 1_000_000)],
)
def test_sizes_as_people_type_them(typed, size):
    assert Options.parse({"ring_size": typed}).ring_size == size


@pytest.mark.parametrize(
    ("typed", "last"), [("80-82", 82), ("80 : 82", 82), ("80..82", 82), (80, 80)]
)
def test_ports_as_people_type_them(typed, last):
    assert Options.parse({"ports": typed}).ports == range(80, last + 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Backend": "shm"}, "nearest is 'backend'"),
        ({"time_out": 1}, "nearest is 'timeout'"),
        ({"backend": "rdma"}, "choose one of auto, shm, nixl, nccl, tcp"),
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


NEAR = "file:///dev/shm/kv"
DISK = "file:///data/kv"
FAR = "redis://far:6379"


def tiers_of(**settings):
    return [(str(tier.store), tier.store_size) for tier in Options.parse(settings).tiers]


@pytest.mark.parametrize(
    "typed",
    [
        [NEAR, FAR],
        (NEAR, FAR),
        f'["{NEAR}", "{FAR}"]',
        f"['{NEAR}', '{FAR}']",
        f"[{NEAR}, {FAR}]",
        f"{NEAR},{FAR}",
        f" {NEAR} {FAR} ",
    ],
)
def test_tiers_as_people_type_them(typed):
    assert tiers_of(store=typed) == [(NEAR, None), (FAR, None)]


@pytest.mark.parametrize("folder", ["/a,b", "/a, b?c=d", "/a/[b]", "/a,file"])
def test_one_url_is_not_split_inside_its_folder(folder):
    assert Options.parse({"store": f"file://{folder}"}).store.folder == folder
    assert Options.parse({"store": [f"file://{folder}"]}) == Options.parse(
        {"store": f"file://{folder}"}
    )


@pytest.mark.parametrize(
    "typed",
    [["1GiB", "2GiB", None], '["1GiB", "2GiB", null]', "1GiB, 2GiB, auto", "[1GiB,2GiB,auto]"],
)
def test_a_size_for_each_tier(typed):
    expected = [(NEAR, 1 << 30), (DISK, 2 << 30), (FAR, None)]
    assert tiers_of(store=[NEAR, DISK, FAR], store_size=typed) == expected


def test_a_single_size_is_for_the_nearest_tier_that_takes_one():
    expected = [(FAR, None), (NEAR, 1 << 30), (DISK, None)]
    assert tiers_of(store=[FAR, NEAR, DISK], store_size="1GiB") == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"store": []}, "1 to 4 URLs"),
        ({"store": [f"file:///{name}" for name in "abcde"]}, "1 to 4 URLs"),
        ({"store": [NEAR, f"{NEAR}/"]}, "listed twice"),
        ({"store": [FAR, "redis://:hunter2@far"]}, "listed twice"),
        ({"store": [NEAR, ":hunter2@far"]}, "option store: use file"),
        ({"store": f'["{NEAR}", "redis://:hunter2@far"'}, "option store: use file"),
        ({"store": [NEAR, [FAR]]}, "option store: use file"),
        ({"store": [NEAR, FAR], "store_size": ["1GiB", "1GiB"]}, "maxmemory"),
        ({"store": [NEAR, DISK], "store_size": ["1GiB", 0]}, "a folder needs"),
        ({"store": [NEAR, DISK], "store_size": ["1GiB"] * 3}, "one for each URL"),
        ({"store": NEAR, "store_size": "1,5GiB"}, "store_size"),
        ({"store_size": ["1GiB", "1GiB"]}, "needs the option store"),
        ({"store_ttl": "1h"}, "needs the option store"),
    ],
)
def test_bad_tiers_name_the_fix_and_no_password(settings, message):
    with pytest.raises(ValueError, match=message) as raised:
        Options.parse(settings)
    assert "hunter2" not in str(raised.value)

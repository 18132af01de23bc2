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

import pytest

from kvconn.config.options import Options


@pytest.mark.parametrize(
    ("key", "replacement"),
    [
        ("proxy_ip", '"proxy"'),
        ("proxy_port", '"proxy"'),
        ("http_port", '"url"'),
        ("send_type", "remove it"),
        ("nccl_num_channels", "NCCL_MAX_NCHANNELS"),
        ("mem_pool_size_gb", '"lease"'),
        ("kv_buffer_size", '"nccl_staging"'),
        ("kv_ip", '"host"'),
        ("kv_port", '"ports"'),
        ("kv_rank", "remove it"),
        ("kv_parallel_size", "remove it"),
    ],
)
def test_an_old_key_names_its_replacement(key, replacement):
    with pytest.raises(ValueError, match=f"P2pNcclConnector.* {key}: .*{replacement}"):
        Options.parse({"backend": "nccl", key: "8"})


def test_all_old_keys_are_named_at_once_and_ahead_of_other_mistakes():
    with pytest.raises(ValueError, match=r"proxy_ip: .* http_port: .* send_type: "):
        Options.parse({"lease": "x", "proxy_ip": "", "http_port": "20001", "send_type": "PUT"})

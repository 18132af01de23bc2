"""Advice for users who bring the settings of P2pNcclConnector, which vLLM has removed."""

from collections.abc import Iterable

CONNECTOR = "P2pNcclConnector"
CONNECTOR_ADVICE = (
    f'vLLM has removed {CONNECTOR}. Use "kv_connector":"kvconn", and `kvconn proxy` in place of '
    "its proxy; kvconn's docs/routers.md has a table of the old keys."
)

_PROXY = 'use "proxy":"http://HOST:PORT", the URL of `kvconn proxy`'
_ADVICE = {
    "proxy_ip": _PROXY,
    "proxy_port": _PROXY,
    "http_port": 'use "url":"http://HOST:PORT", this engine\'s own URL',
    "send_type": "remove it; the decoder always pulls, in the background",
    "nccl_num_channels": "remove it; NCCL's own variables apply, such as NCCL_MAX_NCHANNELS",
    "mem_pool_size_gb": 'remove it; KV waits in the prefiller\'s cache, for as long as "lease"',
    # These keys stood at the top level of --kv-transfer-config. Once vLLM has refused them there,
    # a user may well move them into kv_connector_extra_config.
    "kv_buffer_size": 'remove it; loads stream through "nccl_staging" or "ring_size"',
    "kv_ip": 'use "host" in kv_connector_extra_config',
    "kv_port": 'remove it, or give a range as "ports" in kv_connector_extra_config',
    "kv_rank": "remove it; engines have no fixed ranks",
    "kv_parallel_size": "remove it; any number of engines can come and go",
}


def refuse_retired(keys: Iterable[str]) -> None:
    """Raise one ValueError for all the old keys, since each attempt costs a start of vLLM."""
    advice = [f"{key}: {_ADVICE[key]}." for key in keys if key in _ADVICE]
    if advice:
        raise ValueError(f"kvconn does not take {CONNECTOR}'s keys. {' '.join(advice)}")

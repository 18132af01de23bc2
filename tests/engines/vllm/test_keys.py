"""What vLLM's own config puts into a store's keys."""

import pytest

pytest.importorskip("vllm")


from kvconn.config.options import Options
from kvconn.engines.vllm.identity import engine_identity, store_identity
from tests.helpers.vllm.configs import engine_config, write_model
from tests.helpers.vllm.versions import since


def identity(config, **options):
    parsed = Options.parse({"store": "file:///kv", **options})
    return store_identity(engine_identity(config), config, parsed)


def make_config(folder, weights=1.0, **arguments):
    return engine_config(write_model(folder, weights=weights), **arguments)


def test_the_identity_is_the_content_and_not_the_path(tmp_path):
    ours = identity(make_config(tmp_path / "a"))
    assert ours == identity(make_config(tmp_path / "b"))
    assert ours != identity(make_config(tmp_path / "a", weights=2.0))
    assert ours != identity(make_config(tmp_path / "b", kv_cache_dtype="fp8"))


def test_the_identity_follows_the_users_flags_and_not_what_a_model_edits_as_it_loads(tmp_path):
    def override(hf_config):
        hf_config.update({"rms_norm_eps": 0.1})
        return hf_config

    config = make_config(tmp_path)
    ours = identity(config)
    config.model_config.hf_config.rope_parameters["partial_rotary_factor"] = 1.0
    assert identity(config) == ours
    for flags in (
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}},
        {"hf_overrides": override},
        {"disable_sliding_window": True},
    ):
        assert identity(make_config(tmp_path, **flags)) != ours


@since("0.35")
def test_stored_keys_stay_as_they_were_released(tmp_path):
    fields = identity(make_config(tmp_path))
    assert {key: value for key, value in fields.items() if not key.startswith("config.")} == {
        "weights": '"86155795e9882c789b9120baf2f59d98"',
        "dtype": '"bfloat16"',
        "cache_dtype": '"bfloat16"',
        "vllm": "0.35",
    }
    assert fields["config.num_hidden_layers"] == "2"


def test_weights_without_a_fingerprint_need_a_namespace(tmp_path):
    unreadable = make_config(tmp_path / "a", weights=None)
    sent_later = make_config(tmp_path / "b")
    sent_later.load_config.load_format = "dummy"
    sent_later.weight_transfer_config = object()
    for config in unreadable, sent_later:
        with pytest.raises(ValueError, match="Set the option store_namespace"):
            identity(config)
        assert identity(config, store_namespace="run 7, step 100")

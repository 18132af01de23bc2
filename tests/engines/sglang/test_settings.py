"""Which of SGLang's arguments, and which files beside the weights, make two engines different."""

import logging

import pytest

from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from sglang.srt.runtime_context import get_context

from kvconn.engines.sglang import identity
from tests.helpers.sglang.models import KEY, in_server, save_page, write_model

pytestmark = pytest.mark.slow


@pytest.fixture
def is_shared(attach, pool, tmp_path):
    """Save a page with default arguments, and return a function that looks for it with others."""
    model_path = write_model(tmp_path / "model")
    with in_server(model_path=model_path):
        save_page(attach(pool), pool)

    def is_shared(**arguments):
        with in_server(model_path=model_path, **arguments):
            return attach(pool).exists(KEY)

    return is_shared


def test_every_argument_of_the_installed_sglang_is_listed():
    """If this fails, read what each new argument does, and put it in settings.toml."""
    with in_server():
        names = set(get_context().resolved_server_args_dict())
    assert identity.CATALOG.unlisted(names) == []
    listed = {name.partition("=")[0] for name in identity.CATALOG.kinds if "." not in name}
    assert listed - names == set()


@pytest.mark.parametrize(
    "arguments",
    [
        {"enable_encoder_swa_bounded_replay": True},
        {"enable_int8_mamba_checkpoint": True},
        {"enable_mis": True},
        {"enable_precise_embedding_interpolation": True},
        {"experts_shared_outer_loras": False},
        {"forward_hooks": [{"target_modules": ["*"], "hook_factory": "steering:make"}]},
        {"ep_dispatch_algorithm": "fake"},
        {"load_format": "bitsandbytes"},
        {"model_loader_extra_config": '{"pattern": "other-{rank}.safetensors"}'},
    ],
    ids=str,
)
def test_arguments_that_change_kv_count(is_shared, arguments):
    assert not is_shared(**arguments)


def test_harmless_arguments_leave_the_keys(is_shared):
    assert is_shared(
        port=1,
        api_key="secret",
        attention_backend="triton",
        chunked_prefill_size=128,
        mem_fraction_static=0.5,
        disable_cuda_graph=True,
        ep_dispatch_algorithm="static",
        load_format="safetensors",
        model_loader_extra_config='{"num_threads": 2}',
    )


def test_an_argument_of_a_later_sglang_counts_unless_it_is_at_its_default(
    is_shared, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.delitem(identity.CATALOG.kinds, "api_key")
    assert is_shared()
    assert not is_shared(api_key="hunter2")
    assert "settings.api_key=#" in caplog.text
    assert "hunter2" not in caplog.text


def test_an_unknown_file_beside_the_weights_counts(is_shared, tmp_path):
    (tmp_path / "model" / "README.md").write_text("a model")
    (tmp_path / "model" / "modeling_own.py").write_text("")
    assert is_shared()
    (tmp_path / "model" / "mask_embedding.pt").write_text("1")
    assert not is_shared()


def test_a_models_own_code_counts_where_it_runs(attach, pool, tmp_path):
    model_path = write_model(tmp_path / "model", auto_map={"AutoModel": "modeling_own.Model"})
    code = tmp_path / "model" / "modeling_own.py"
    with in_server(model_path=model_path, trust_remote_code=True, model_impl="transformers"):
        code.write_text("scale = 1")
        save_page(attach(pool), pool)
        assert attach(pool).exists(KEY)
        code.write_text("scale = 2")
        assert not attach(pool).exists(KEY)


def test_a_variable_that_changes_what_the_model_computes_counts(is_shared, monkeypatch):
    monkeypatch.setenv("SGLANG_SIMULATE_UNIFORM_EXPERTS", "1")
    assert not is_shared()

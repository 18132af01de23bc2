"""Models whose KV depends on later tokens."""

from dataclasses import replace

import pytest
import torch
import transformers

pytest.importorskip("vllm")

from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.helpers.models import VOCAB, random_prompt
from tests.helpers.peers import until
from tests.helpers.store.places import place
from tests.helpers.vllm import rig as rigs
from tests.helpers.vllm.fleets import settle
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN
from tests.helpers.vllm.servers import FIXED_CACHE, Server, cpu_only

SHARED = random_prompt(260, "shared")
FIRST = SHARED + random_prompt(40, "first")
SECOND = SHARED + random_prompt(40, "second")


def with_config(kind, **overrides):
    return replace(kind, arguments=kind.arguments | {"hf_overrides": overrides})


def make_hrm_text(folder):
    config = transformers.AutoConfig.for_model(
        "hrm_text",
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        head_dim=32,
        H_cycles=1,
        L_cycles=2,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def greedy_tokens(model, prompt, output):
    """Return the best token at each place of `output`, when the prompt attends both ways."""
    tokens = torch.tensor([prompt + output[:-1]])
    in_prompt = (torch.arange(tokens.shape[1]) < len(prompt)).long()[None]
    logits = model(tokens, token_type_ids=in_prompt).logits[0, len(prompt) - 1 :]
    return logits.argmax(-1).tolist()


@pytest.mark.engine
@cpu_only
def test_hrm_text_shares_kv_only_between_equal_prompts(tmp_path, request):
    model = make_hrm_text(tmp_path / "model")
    flags = [*FIXED_CACHE, "--max-model-len=512", "--max-num-batched-tokens=512"]
    with place("file", tmp_path) as (options, _):
        env = {"VLLM_SERVER_DEV_MODE": "1"}
        log = tmp_path / "engine.log"
        engine = Server(
            tmp_path / "model", log, "kv_both", flags, env, kv_connector_extra_config=options
        )
        request.addfinalizer(engine.stop)
        engine.wait_ready()

        def ask(prompt, params=None):
            """Assert a right answer, and return how many tokens were loaded for it."""
            loaded = engine.loaded_tokens()
            total = engine.metric("prompt_tokens_total")
            output = engine.decode(prompt, params)
            assert output == greedy_tokens(model, prompt, output)
            until(lambda: engine.metric("prompt_tokens_total") > total)
            settle(engine)
            return engine.loaded_tokens() - loaded

        assert ask(FIRST) == 0
        assert ask(SECOND) == 0
        assert ask(FIRST) == 288
        handed_off = random_prompt(100, "hand-off")
        assert ask(handed_off, engine.prefill(handed_off)) == 99


def test_a_config_that_is_not_causal_shares_no_prefix(rig):
    engine = rig(with_config(PLAIN, is_causal=False), store=True)
    loaded = []
    for prompt in FIRST, SECOND, FIRST:
        loaded.append(engine.decode(prompt))
        engine.clear_prefix_cache()
    assert loaded == [0, 0, 288]


@pytest.mark.parametrize("backend", ["shm", "store"])
def test_a_prompt_that_attends_both_ways_is_not_offered_unless_it_ran_whole_and_alone(rig, backend):
    engine = rig(with_config(PLAIN, is_causal=False), store=True, backend=backend)
    in_two_steps = random_prompt(rigs.STEP_TOKENS + 50, "two steps")
    assert engine.prefill(in_two_steps) is None
    engine.clear_prefix_cache()
    assert engine.decode(in_two_steps) == 0
    engine.clear_prefix_cache()

    # After a preemption, the prompt is computed together with its output so far.
    request = engine.submit([1, 2, 3], 20, do_remote_decode=True)
    until(lambda: engine.step() and not engine.scheduler.connector.has_pending_push_work())
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert engine.run(request).params is None
    assert engine.prefill(FIRST)


def test_a_recurrent_model_that_attends_both_ways_is_not_truncated_for_a_hand_off(rig):
    assert rig(with_config(KINDS["linear"], is_causal=False)).prefill([1, 2, 3, 4]) is None


@pytest.mark.parametrize(("both_ways", "keys"), [(False, 1), (True, 2)])
def test_a_prompt_with_an_image_that_attends_both_ways_shares_no_prefix(
    rig, monkeypatch, both_ways, keys
):
    monkeypatch.setattr("vllm.config.ModelConfig.is_mm_prefix_lm", both_ways)
    engine = rig(PLAIN, store=True)
    image = MultiModalFeatureSpec(None, "image", "a" * 64, PlaceholderRange(offset=250, length=8))

    def contexts(**inputs):
        requests = [engine.submit(prompt, inputs=inputs) for prompt in (FIRST, SECOND)]
        states = [engine.request_table.get(request.request_id) for request in requests]
        return {state.prompt.store_inputs().context for state in states}

    assert len(contexts(mm_features=[image])) == keys
    assert len(contexts()) == 1


@pytest.mark.parametrize(("rope_type", "shares"), [("dynamic", False), ("linear", True)])
def test_rope_that_follows_the_longest_sequence_shares_nothing(rig, monkeypatch, rope_type, shares):
    """vLLM's Transformers backend leaves such a module in the model for a long --max-model-len."""
    rope = {"rope_type": rope_type, "factor": 2.0, "rope_theta": 1e4}
    model = rigs.RigModel()
    model.rotary = LlamaRotaryEmbedding(transformers.LlamaConfig(rope_parameters=rope))
    monkeypatch.setattr(rigs, "RigModel", lambda: model)
    engine = rig(PLAIN, store=True)
    engine.decode(FIRST)
    engine.clear_prefix_cache()
    assert bool(engine.decode(FIRST)) == shares
    assert bool(engine.prefill(SECOND)) == shares

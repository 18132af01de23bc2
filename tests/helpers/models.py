"""Small seeded models, and transformers as the judge of their tokens."""

import copy
import itertools
import json
import random
import string

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB = 4096
IMAGE_TOKEN = 1  # `random_prompt` never draws it.
IMAGE_PIXELS = 64  # The width and the height.
TEXT_MARKERS = ["<s>", "<pad>", "</s>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
_COMMON = {"vocab_size": VOCAB, "max_position_embeddings": 4096, "tie_word_embeddings": False}
_CPU = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
# GPU attention kernels take only the head sizes of real models.
_GPU = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "initializer_range": 0.04,
}


def _settings(kind, gpu):
    if kind == "deepseek_v3":
        heads, width = (16, 128) if gpu else (4, 32)
        return {
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "q_lora_rank": 64,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": width,
            "v_head_dim": width,
            "first_k_dense_replace": 4,  # no experts: a near tie in routing would pass for a fault
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "moe_intermediate_size": 64,
        }
    if kind == "gemma3_text":
        layers = ["sliding_attention", "full_attention"] * (2 if gpu else 1)
        return {
            "num_key_value_heads": 2,
            "head_dim": 64,
            "sliding_window": 32,
            "layer_types": layers,
        }
    if kind == "gemma4_text":
        return {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "global_head_dim": 64,
            "sliding_window": 32,
            "vocab_size_per_layer_input": VOCAB,
            "hidden_size_per_layer_input": 16,
            "tie_word_embeddings": True,
        }
    if kind == "falcon_h1":
        size = {"mamba_d_ssm": 512, "mamba_d_state": 64} if gpu else {}
        return {
            "num_key_value_heads": 2,
            "mamba_d_ssm": 128,
            "mamba_d_state": 16,
            "mamba_n_heads": 8,
            "mamba_d_head": 64 if gpu else 16,
            "mamba_chunk_size": 64,
        } | size
    if kind == "qwen3_next":
        return {
            "num_key_value_heads": 2,
            "head_dim": 128,
            "layer_types": ["linear_attention", "full_attention"] * (2 if gpu else 1),
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 64,
            # On a GPU vLLM insists on some experts. All are used, so none can tie.
            "mlp_only_layers": [1, 2, 3] if gpu else [0, 1],
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
            "linear_value_head_dim": 64,
        }
    return {"num_key_value_heads": 2} if kind == "llama" else {"eos_token_id": 2}


def make_model(kind, folder, gpu=False, seed=0):
    """Save a random model and return it in float32."""
    settings = _COMMON | (_GPU if gpu else _CPU) | _settings(kind, gpu)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings),
        dtype=torch.bfloat16 if gpu else torch.float32,
    )
    model.save_pretrained(folder)
    return model.float().eval()


def make_llava(folder, gpu=False):
    """Save a random LLaVA and its processor. Return the model in float32, and the processor."""
    patch = 8  # So an image takes 64 tokens.
    vision = transformers.CLIPVisionConfig(
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_act="relu",  # The default needs a kernel that vLLM lacks on a CPU.
        image_size=IMAGE_PIXELS,
        patch_size=patch,
    )
    settings = _COMMON | (_GPU if gpu else _CPU) | _settings("llama", gpu)
    text = transformers.LlamaConfig(**settings, architectures=["LlamaForCausalLM"])
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.bfloat16 if gpu else torch.float32
    )
    model.save_pretrained(folder)
    # vLLM expects the names that the vision tower's tensors have in published checkpoints.
    weights = folder / "model.safetensors"
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(weights).items()
    }
    save_file(tensors, weights)

    images = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": IMAGE_PIXELS}, crop_size=IMAGE_PIXELS
    )
    processor = transformers.LlavaProcessor(
        images,
        _tokenizer({IMAGE_TOKEN: "<image>"}),
        patch_size=patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token="<image>",
    )
    processor.save_pretrained(folder)
    return model.float().eval(), processor


def make_adapter(model, folder, seed):
    """Save a random LoRA adapter, and return a copy of `model` with it merged in."""
    merged = copy.deepcopy(model)
    tensors = {}
    rank = 8
    torch.manual_seed(seed)
    for name, module in merged.named_modules():
        if name.endswith(("k_proj", "v_proj")) and "vision_tower" not in name:
            a = torch.randn(rank, module.in_features) * module.in_features**-0.5
            b = torch.randn(module.out_features, rank) * 0.3
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
            module.weight.data += b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    settings["target_modules"] = ["k_proj", "v_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


def write_adapter(folder, size):
    """Save the files of an adapter that fits no model, and return its path. Sizes tell it apart."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    save_file({"a": torch.ones(size)}, folder / "adapter_model.safetensors")
    return str(folder)


def random_prompt(length, seed):
    return random.Random(f"{seed} {length}").choices(range(3, VOCAB), k=length)


@torch.no_grad()
def shortfall(model, prompt, output):
    """Return how far the worst output token's logit trails the best. It is 0 if all are greedy."""
    logits = model(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
    return float((logits.max(-1).values - logits[range(len(output)), output]).max())


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def save_tokenizer(folder):
    """Save a tokenizer in which token n is the word `wn`, and a chat is its messages' words."""
    _tokenizer({}).save_pretrained(folder)


def save_text_tokenizer(folder):
    """Save a tokenizer that can spell any text, for grammars and parsers.

    Its tokens are TEXT_MARKERS, every byte, and then runs of letters. A chat is its messages' text,
    and it begins with the model's reasoning unless `enable_thinking` is false.
    """
    levels = tokenizers.pre_tokenizers.ByteLevel
    runs = (itertools.product(string.ascii_lowercase, repeat=length) for length in (2, 3))
    pieces = [*TEXT_MARKERS, *sorted(levels.alphabet()), *map("".join, itertools.chain(*runs))]
    vocabulary = {piece: token for token, piece in enumerate(pieces[:VOCAB])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = levels(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(TEXT_MARKERS[3:])
    template = (
        "{% for message in messages %}{{ message.content }} {% endfor %}"
        "<think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, eos_token="</s>"
    ).save_pretrained(folder)


def _tokenizer(special_words):
    vocabulary = {special_words.get(token, f"w{token}"): token for token in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special_words.values()))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)

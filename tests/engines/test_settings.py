"""The catalog of an engine's settings and the files beside its weights, without an engine."""

import dataclasses
import enum
import logging
import os

import pytest
import torch
from safetensors.torch import save_file

pytest.importorskip("pydantic")

from kvconn.cache.identity import SAMPLE_BYTES, difference, model_digest, model_identity
from kvconn.engines.model_files import MAX_FILES, file_fields
from kvconn.engines.settings import REQUIRED, Catalog, as_plain_data, defaults_of, log_identity

CATALOG = """
[[counted]]
reason = "It changes KV."
names = "mode"

[[harmless]]
reason = "They do not."
names = "mode=fast"
inner = "port"
"""


@dataclasses.dataclass
class Inner:
    port: int = 0
    new: object = 1


@dataclasses.dataclass
class Settings:
    mode: str = "auto"
    inner: Inner | None = None
    new_section: Inner | None = None


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "catalog.toml").write_text(text)
        return Catalog.read(tmp_path / "catalog.toml")

    return read


@pytest.mark.parametrize(
    ("settings", "counted"),
    [
        (Settings(), []),
        (Settings("fast", Inner(port=80)), []),
        (Settings("other"), ["settings.mode"]),
        (Settings(inner=Inner(new=None)), ["settings.inner.new"]),
        (Settings(new_section=Inner()), ["settings.new_section"]),
    ],
)
def test_what_counts(read, settings, counted):
    assert list(read(CATALOG).identity_fields(settings, {})) == counted


def test_a_catalog_names_what_it_lacks_and_refuses_a_careless_entry(read):
    assert read(CATALOG).unlisted(["mode", "inner", "inner.port", "inner.new"]) == ["inner.new"]
    with pytest.raises(ValueError, match="needs a reason"):
        read('[[harmless]]\nnames = "a"')
    with pytest.raises(ValueError, match="lists mode twice"):
        read(CATALOG + '[[covered]]\nreason = "Why not."\nnames = "mode"')


def test_values_are_the_same_in_every_process():
    color = enum.Enum("Color", "RED")
    value = {"set": {"b", "a", "c"}, 1: (color.RED, torch.float16, Inner(), os.path.join)}
    assert as_plain_data(value) == {
        "set": ["a", "b", "c"],
        "1": ["RED", "torch.float16", {"port": 0, "new": 1}, "posixpath.join"],
    }


def test_a_value_that_cannot_be_compared_matches_no_other_engine(read, caplog):
    catalog = read(CATALOG)
    endless = []
    endless.append(endless)
    for value in object(), lambda: 0, endless:
        settings = Settings(inner=Inner(new=value))
        assert catalog.identity_fields(settings, {}) != catalog.identity_fields(settings, {})
    assert "its setting inner.new cannot be compared" in caplog.text


def test_defaults_of_the_kinds_of_class_that_engines_use():
    msgspec = pytest.importorskip("msgspec")
    from pydantic import Field

    class Struct(msgspec.Struct):
        first: int
        second: list = msgspec.field(default_factory=lambda: [1])
        third: int = 3

    @dataclasses.dataclass
    class Data:
        first: int
        second: list = dataclasses.field(default_factory=lambda: [1])
        third: int = Field(default=3, gt=0)

    for cls in Struct, Data:
        assert defaults_of(cls) == {"first": REQUIRED, "second": [1], "third": 3}


def test_credentials_in_a_models_url_are_not_shown(caplog):
    caplog.set_level(logging.DEBUG)
    identity = model_identity({"layers": 2}, "w", weights_name="s3://me:hunter2@host/m?key=hunter2")
    log_identity(identity)
    shown = caplog.text + difference(identity, {})
    assert shown.count("s3://***@host/m") == 2
    assert "config.layers=2" in caplog.text
    assert "hunter2" not in shown


def test_the_usual_files_of_a_model_do_not_count(tmp_path):
    save_file({"w": torch.ones(4)}, tmp_path / "any name.safetensors")
    names = """
        .gitattributes LICENSE LICENSE-MODEL README.md USE_POLICY.md added_tokens.json
        chat_template.jinja config.json consolidated.00.pth generation_config.json merges.txt
        modeling_x.py preprocessor_config.json pytorch_model-00001-of-00002.bin
        pytorch_model.bin.index.json recipe.yaml special_tokens_map.json tekken.json tf_model.h5
        tokenizer.json tokenizer.model tokenizer.model.v3 trainer_state.json vocab.json
        USAGE_POLICY MODEL_LICENSE SYSTEM_PROMPT.txt consolidated.00.pt params.json spk_dict.pt
        qwen.tiktoken cache_autogptq_cuda_256.cpp gemma-2b.gguf quant_log.csv hf_quant_config.json
        config.json.bak
    """
    for name in names.split():
        (tmp_path / name).write_text("{}")
    (tmp_path / "checkpoint-100").mkdir()
    os.mkfifo(tmp_path / "pipe")
    assert file_fields(tmp_path, runs_code=False) == {}
    assert list(file_fields(tmp_path, runs_code=True)) == ["files.modeling_x.py"]


def test_an_unknown_file_counts_by_all_its_bytes(tmp_path):
    content = bytearray(os.urandom(100 * SAMPLE_BYTES))
    file = tmp_path / os.fsdecode(b"not utf-8 \xff")
    file.write_bytes(content)
    before = model_digest(file_fields(tmp_path, runs_code=False))
    content[12345] ^= 1
    file.write_bytes(content)
    assert model_digest(file_fields(tmp_path, runs_code=False)) != before


def test_a_quantizers_file_counts_only_if_the_config_does_not_replace_it(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    assert file_fields(tmp_path, runs_code=False)
    (tmp_path / "config.json").write_text('{"quantization_config": {"bits": 4}}')
    assert not file_fields(tmp_path, runs_code=False)


def test_many_files_become_one_field(tmp_path):
    for number in range(MAX_FILES + 1):
        (tmp_path / f"table{number}").write_text("a")
    before = file_fields(tmp_path, runs_code=False)
    assert len(before) == 1
    (tmp_path / "table7").write_text("b")
    assert file_fields(tmp_path, runs_code=False) != before

"""What kvconn assumes of the flags of `vllm serve`, against the installed vLLM's own parser."""

import json
import os
import subprocess
import sys

import pytest

from kvconn import cli
from kvconn.engines.vllm.compat.flags import installed_flags
from tests.helpers.vllm.servers import ENVIRONMENT

pytestmark = pytest.mark.engine

# This writes each spelling of each flag to a file, with whether it takes no value. Then it makes
# two configurations with offloading, of which only the second has kvconn to lose.
SCRIPT = """
import json, sys
from vllm.config import CacheConfig, KVTransferConfig, VllmConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
flags = {name: action.nargs == 0 for name, action in parser._option_string_actions.items()}
with open(sys.argv[1], "w") as file:
    json.dump(flags, file)

for connector in None, KVTransferConfig(kv_connector="kvconn", kv_role="kv_producer"):
    cache = CacheConfig(kv_offloading_size=1)
    config = VllmConfig(cache_config=cache, kv_transfer_config=connector)
    print("connector:", config.kv_transfer_config.kv_connector, flush=True)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-c", SCRIPT, folder / "flags.json"]
        run = subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log)
    assert run.returncode == 0, (folder / "log").read_text()
    return folder


def test_the_flags_in_the_source_are_those_of_the_parser(folder):
    expected = json.loads((folder / "flags.json").read_text())
    del expected["-h"], expected["--help"]
    assert {name: flag.is_switch for name, flag in installed_flags().items()} == expected


def test_plain_vllm_warns_when_offloading_replaces_kvconn(folder):
    without_kvconn, with_kvconn, _ = (folder / "log").read_text().split("connector: Offloading")
    assert "WITHOUT kvconn" not in without_kvconn
    assert "WITHOUT kvconn" in with_kvconn


PLUGIN = """
def register():
    from vllm.platforms import current_platform

    def add_flags(parser=None):
        parser.add_argument("--from-a-plugin")

    current_platform.pre_register_and_update = add_flags
"""


def test_kvconn_serve_passes_on_a_flag_that_a_plugin_adds(tmp_path, monkeypatch, capsys):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    metadata = tmp_path / "plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\np = plugin:register\n")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    assert cli.main(["serve", "m", "--dry-run", "--from-a-plugin=1"]) == 0
    assert capsys.readouterr().out.count("--from-a-plugin=1") == 2

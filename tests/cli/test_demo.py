"""The failures of `kvconn demo`. tests/test_package.py runs it to success, from an installation."""

import re

import pytest

from kvconn import cli
from kvconn.cli import demo


class CorruptingEngine(demo.DemoEngine):
    def load(self, ticket):
        loaded = super().load(ticket)
        self.past.layers[0].values.neg_()
        return loaded


@pytest.mark.network
def test_the_demo_fails_when_the_tokens_differ(monkeypatch, capsys):
    monkeypatch.setattr(demo, "DemoEngine", CorruptingEngine)
    assert cli.main(["demo", "--tokens=8"]) == 1
    assert re.search(r"same tokens +NO", capsys.readouterr().out)


def test_the_demo_names_a_missing_model(tmp_path, capsys):
    assert cli.main(["demo", "--model", str(tmp_path / "no such model")]) == 1
    assert "no such model" in capsys.readouterr().err

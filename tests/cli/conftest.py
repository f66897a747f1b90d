import sys

import pytest

from jax_mxquant._cli import command


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jax_mxquant", *map(str, arguments)])
        command.main()
        return capsys.readouterr()

    return run

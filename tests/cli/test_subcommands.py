import shlex
import subprocess
import sys
import sysconfig
from argparse import ArgumentParser
from pathlib import Path

import pytest
from helpers import TINY

from stability_gap import __version__
from stability_gap.__main__ import COMMANDS, main
from stability_gap.config.composer import Composer

PROGRAM = Path(sysconfig.get_path("scripts"), "stability-gap")


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def examples(call, command):
    done = call(main, command, "--help")
    assert done.status == 0
    lines = done.out.partition("examples:")[2].strip().splitlines()
    return [shlex.split(line)[1:] for line in lines]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_each_command_knows_the_version(call, command):
    assert call(main, *command, "--version")[:2] == (0, f"stability-gap {__version__}\n")


def test_the_commands_are_listed_and_an_unknown_one_is_refused(call):
    assert all(name in call(main).out for name in COMMANDS)
    refused = call(main, "trian")
    assert refused.status == 2 and "'trian'" in refused.err and "train" in refused.err


class Parsed(Exception):
    pass


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"train"}))
def test_the_examples_in_the_help_are_understood(call, monkeypatch, command):
    def stop(parser, arguments):
        assert parser.parse_known_args(arguments)[1] == []
        raise Parsed

    listed = examples(call, command)
    assert listed and all(words[0] == command for words in listed)
    monkeypatch.setattr(ArgumentParser, "parse_intermixed_args", stop)
    monkeypatch.setattr(ArgumentParser, "parse_args", stop)
    module = __import__(f"stability_gap.{COMMANDS[command][0]}", fromlist=["main"])
    for words in listed:
        with pytest.raises(Parsed):
            module.main(words[1:])


def test_the_examples_of_train_compose(call):
    sizes = []
    for words in examples(call, "train"):
        overrides = [word for word in words[1:] if word != "--multirun"]
        sizes.append(len(Composer(overrides, multirun=True).sweep()))
    assert sizes == [1, 1, 6]


def test_the_installed_command_finds_a_users_module_also_in_workers(tmp_path):
    (tmp_path / "mine.py").write_text("from torch.optim import SGD\nclass Mine(SGD): pass\n")
    command = [PROGRAM, "train", "-m", *TINY, "optimizer._target_=mine.Mine", "seed=0,1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 of 2 runs finished" in done.stdout, done.stderr

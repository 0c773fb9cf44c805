import json
import shlex

import pytest

from stability_gap import measure


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def measured(call):
    """The JSON result of a command that must succeed."""

    def run(*arguments):
        done = call(measure.main, *arguments, "--format", "json", "--no-plot")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def notes(call):
    """The standard error of a command that must succeed."""

    def run(*arguments):
        done = call(measure.main, *arguments, "--no-plot")
        assert done.status == 0, done.err
        return done.err

    return run


@pytest.fixture
def refused(call):
    """The message of a command that must be refused without a result."""

    def run(*arguments):
        done = call(measure.main, *arguments, "--no-plot")
        assert (done.status, done.out) == (2, "")
        return done.err[done.err.index("error: ") :]

    return run


@pytest.fixture
def pasted(refused, measured):
    """The JSON result of the line that a refusal offers with `flag`, or with a flag's value."""

    def run(*arguments, flag="--columns"):
        lines = refused(*arguments).splitlines()[1:]
        commands = [shlex.split(line) for line in lines]
        added = len(arguments) + 3  # After "stability-gap measure", the arguments and --no-plot.
        (command,) = (command for command in commands if flag in command[added:])
        assert command[:2] == ["stability-gap", "measure"]
        return measured(*command[2:])

    return run

import contextlib

import psutil
import pytest

from tests.commands import Command


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These run one at a time, beside the other tests."""
    for item in items:
        if "end_to_end" in item.path.parts:
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture
def tokenmill(tmp_path):
    commands = []

    def start(*arguments, environment=None, wrapper=()):
        commands.append(Command(arguments, tmp_path, environment or {}, wrapper))
        return commands[-1]

    yield start
    for command in commands:
        for process in command.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        command.process.wait()

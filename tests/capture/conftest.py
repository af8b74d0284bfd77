"""Counting captures."""

import pytest

from convpool.capture import captures


@pytest.fixture
def captured(monkeypatch):
    """The modules that Dynamo is asked to capture, in order."""
    modules, capture = [], captures.dynamo().capture

    def noting(module, *rest):
        modules.append(module)
        return capture(module, *rest)

    monkeypatch.setattr(captures.dynamo(), "capture", noting)
    return modules

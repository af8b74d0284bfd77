"""Counting captures."""

import pytest

from convpool.capture import captures


@pytest.fixture
def captured(monkeypatch):
    """The modules that Dynamo is asked to capture, in order."""
    modules, translation = [], captures.dynamo()._Translation

    def noting(module, *rest):
        modules.append(module)
        return translation(module, *rest)

    monkeypatch.setattr(captures.dynamo(), "_Translation", noting)
    return modules

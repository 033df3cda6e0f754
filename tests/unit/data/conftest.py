import pytest

from evseg.utils.logging import logger


@pytest.fixture
def log_messages(monkeypatch):
    """The warnings of the ``evseg`` logger, which does not propagate to ``caplog`` once a step has run."""
    messages = []
    monkeypatch.setattr(logger, "warning", lambda message, *arguments: messages.append(message % arguments))
    return messages

import pytest


@pytest.fixture(autouse=True)
def _shorten_retry_interval(monkeypatch):
    monkeypatch.setattr("fewsight.capture.reader.RETRY_INTERVAL_S", 0.1)
    monkeypatch.setattr("fewsight.capture.sources.RETRY_INTERVAL_S", 0.02)

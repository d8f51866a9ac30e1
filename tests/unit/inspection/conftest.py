import pytest

from fewsight.inspection.inspector import Inspector


@pytest.fixture(scope="session")
def inspector(embedder):
    return Inspector(embedder)

import os
import re
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest

import fewsight
from fewsight.config.model import ModelConfig
from fewsight.demo.synthetic_images import write_gallery
from fewsight.inference.embedder import Embedder
from fewsight.server.subprocess import FEWSIGHT_COMMAND
from tests.golden import images as color_images
from tests.helpers.datasets import DATA_DIRECTORY

os.environ["OMP_NUM_THREADS"] = "1"  # Test files run in parallel, so PyTorch's threads would oversubscribe the cores.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise each of the many subprocesses compiles the package.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

HOST_CAPABILITY_PATTERN = "GPU|namespace|mounting"  # Skip reasons that no installation can remedy.
LONGEST_FILES = (
    "unit/export/test_training.py",
    "unit/export/test_detection.py",
    "golden/test_base_detector.py",
    "unit/export/test_backbones.py",
    "unit/export/test_export.py",
    "golden/test_cli.py",
    "e2e/test_cli.py",
    "integration/test_serve.py",
    "e2e/test_console.py",
    "e2e/test_distributed.py",
)


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that all test workers finish at about the same time."""
    ranks = {Path(__file__).parent / path: rank for rank, path in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With CI=true, a test that lacks a data set or a program fails instead of being skipped."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not re.search(HOST_CAPABILITY_PATTERN, reason):
            report.outcome, report.longrepr = "failed", f"CI=true does not allow this skip. {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_directories(tmp_path_factory):
    os.environ["FEWSIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FEWSIGHT_STATE"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def data():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("the public data sets are absent; set FEWSIGHT_DATA")
    return DATA_DIRECTORY


@pytest.fixture
def racing_threads():
    """Minimize the interpreter's thread switch interval, to expose race conditions."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="session")
def gallery(tmp_path_factory):
    """A read-only gallery of the demo's classes: gear, bolt, chip and die."""
    return write_gallery(tmp_path_factory.mktemp("gallery"), np.random.default_rng(0))


@pytest.fixture
def mutable_gallery(tmp_path):
    return write_gallery(tmp_path / "gallery", np.random.default_rng(0))


@pytest.fixture(scope="session")
def color_gallery(tmp_path_factory):
    """A read-only gallery of red, green and blue, for `tests.helpers.color_model`."""
    return color_images.write_gallery(tmp_path_factory.mktemp("color_gallery"))


@pytest.fixture(scope="session")
def embedder():
    return Embedder(ModelConfig(device="cpu"))


@pytest.fixture(scope="session")
def shared_recognizer(gallery):
    return fewsight.Recognizer(gallery)


@pytest.fixture
def recognizer(shared_recognizer):
    shared_recognizer.reset()
    return shared_recognizer


@pytest.fixture(scope="session")
def cli():
    """Return a function that runs a command, and checks its exit `status` and that it printed no traceback."""

    def run_command(*arguments, status=0, env=(), **options):
        env = {**os.environ, "COLUMNS": "200", **dict(env)}
        process = subprocess.run(
            [*FEWSIGHT_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240, env=env, **options
        )
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_command

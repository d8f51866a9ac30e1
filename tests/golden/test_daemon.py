import pytest

from .processes import MOSQUITTO_PATH
from .scenario import run_scenario
from .snapshot import assert_snapshot_holds

pytestmark = pytest.mark.skipif(not MOSQUITTO_PATH, reason="mosquitto is not installed")

SNAPSHOT_NAMES = [
    "wire", "openapi", "http", "probes", "metrics", "event_stream", "file_sink", "webhook", "mqtt", "watch", "log",
    "state_files",
]  # fmt: skip


@pytest.fixture(scope="module")
def daemon_snapshots(tmp_path_factory):
    return run_scenario(tmp_path_factory.mktemp("scenario"))


@pytest.mark.parametrize("name", SNAPSHOT_NAMES)
def test_daemon_after_scenario_keeps_released_interface(daemon_snapshots, name):
    assert_snapshot_holds(name, daemon_snapshots[name])

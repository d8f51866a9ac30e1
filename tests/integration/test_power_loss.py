import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATION_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]


def test_clients_after_host_power_loss_get_results_again():
    probe = [*ISOLATION_COMMAND, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot create a network namespace with a veth pair")
    command = [*ISOLATION_COMMAND, sys.executable, Path(__file__).with_name("power_loss.py")]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout).keys() == {"live", "lossless"}

"""Run `scan` on two Ray nodes, kill one busy worker, and print the output. It must run in a network namespace.

Usage: python two_nodes.py INPUT_DIRECTORY SCAN_ARGUMENT...
"""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

from fewsight.distributed.ray_session import disable_cloud_detection
from fewsight.server.subprocess import FEWSIGHT_COMMAND

HEAD_ADDRESS = "127.0.0.1:6379"


def start_node(hidden_directory, *options):
    """`hidden_directory` is empty in the node's mount namespace, as it would be on another host."""
    ray_command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--node-ip-address=127.0.0.1", "--num-cpus=1"]
    mount_command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden_directory]
    command = [*mount_command, *ray_command, "--object-store-memory=100000000", *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/")


def find_busy_workers():
    return [process for process in psutil.process_iter(["cmdline"]) if "scan_batch" in str(process.info["cmdline"])]


def main(input_directory, *scan_arguments):
    assert list(psutil.net_if_addrs()) == ["lo"]
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONUNBUFFERED": "1"}
    with disable_cloud_detection():
        start_node(input_directory, "--head", "--include-dashboard=false")
        # The node has no real GPU, so its batches fall back to the CPU.
        start_node(input_directory, f"--address={HEAD_ADDRESS}", "--num-gpus=1")
        command = [*FEWSIGHT_COMMAND, "scan", "--ray", HEAD_ADDRESS, *scan_arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as scan_process:
            print(scan_process.stdout.readline(), end="")
            while len(workers := find_busy_workers()) < 2:
                assert scan_process.poll() is None, "the two nodes were never busy at the same time"
            workers[0].kill()
            Path(input_directory, "killed").touch()
            print(scan_process.stdout.read(), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])

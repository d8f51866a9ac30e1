"""CPU and memory resources of this process."""

import ctypes
import math
import os
import sys
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def count_usable_cores() -> int:
    """Return the core count, limited by CPU affinity and by the quota of a container or a systemd unit."""
    # joblib.cpu_count reads only the root cgroup, so it misses a unit's quota, and its import slows start-up.
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not _CGROUP_MEMBERSHIP_PATH.exists():
        return core_count
    _, _, cgroup = _CGROUP_MEMBERSHIP_PATH.read_text().splitlines()[-1].split(":", 2)
    return min([core_count, *read_cgroup_quotas(_CGROUP_ROOT, cgroup)])


def read_cgroup_quotas(root: Path, cgroup: str) -> list[int]:
    """Return the CPU quota, rounded up to whole cores, of `cgroup` and of each of its ancestors that has one."""
    relative_path = Path(cgroup.lstrip("/"))
    quota_files = [[root / ancestor / "cpu.max"] for ancestor in (relative_path, *relative_path.parents)]
    quota_files.append([root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"])  # cgroup v1
    quotas = []
    for paths in quota_files:
        if paths[0].exists():
            quota_us, period_us = " ".join(path.read_text() for path in paths).split()
            if quota_us not in ("max", "-1"):
                quotas.append(math.ceil(int(quota_us) / int(period_us)))
    return quotas


def release_freed_memory() -> None:
    """Return freed heap pages to the system. glibc would retain the tens of megabytes that loading a model frees."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)

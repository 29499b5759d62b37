"""What CPU a worker runs on, and how much of it it may use."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch


def cpu_name() -> str:
    """Includes the family and model numbers, since virtual machines often hide the name."""
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\t*: (.*)$", path.read_text(), re.M)) if path.exists() else {}
    if not {"model name", "cpu family", "model"} <= fields.keys():
        return f"{platform.machine()} {fields.get('CPU part', platform.processor())}".strip()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def usable_threads() -> int:
    """Returns torch's default, capped by a container's quota unless OMP_NUM_THREADS is set."""
    quota = math.inf if os.getenv("OMP_NUM_THREADS") else cpu_quota()
    return math.ceil(min(torch.get_num_threads(), quota))


def cpu_quota(root: Path = Path("/")) -> float:
    """Returns the lowest limit, in cores, on this process's cgroup or on one above it."""
    quotas = [math.inf]
    for folder in _cgroup_folders(root):
        # Without a limit, version 2 of cgroups says "max" and version 1 says -1.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdigit():
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))

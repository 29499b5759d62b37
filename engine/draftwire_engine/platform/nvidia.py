"""Says why torch cannot use a machine's NVIDIA GPU."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# Each major version of CUDA needs at least this Linux driver.
_FIRST_DRIVERS = {12: 525, 13: 580}


class _Driver(NamedTuple):
    version: str
    cuda: int  # This is the newest major version of CUDA that it supports.
    gpus: int


def unusable_gpu() -> str | None:
    """Gives the cause and the remedy, unless torch has a GPU, there is none, or all are hidden."""
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    if (visible is not None and visible.strip() in ("", "-1")) or torch.cuda.is_available():
        return None
    driver = _driver()
    if not (driver.gpus if driver else _is_on_pci_bus()):
        return None

    problems = []
    if not torch.version.cuda:
        problems.append(
            f"torch {torch.__version__} is built without CUDA, so install a CUDA build of torch "
            "or use the GPU image"
        )
    if driver is None:
        problems.append(
            "no NVIDIA driver answers, so install one, reboot if it was just upgraded, or give "
            "the container the GPU (docker run --gpus all)"
        )
    elif torch.version.cuda:
        problems.append(_driver_problem(driver, int(torch.version.cuda.partition(".")[0]), visible))
    return f"this machine has an NVIDIA GPU, but {'; and '.join(problems)}"


def _driver_problem(driver: _Driver, cuda: int, visible: str | None) -> str:
    if driver.cuda < cuda:
        needed = f"{_FIRST_DRIVERS[cuda]} or later" if cuda in _FIRST_DRIVERS else "a newer one"
        return (
            f"its driver {driver.version} is too old for torch's CUDA {cuda}, so upgrade the "
            f"driver to {needed}, or install a torch built for CUDA {driver.cuda}"
        )
    if visible is not None:
        return f"torch finds none with CUDA_VISIBLE_DEVICES={visible}, so correct or unset that"
    return (
        f"CUDA does not start on driver {driver.version}; "
        "`python -c 'import torch; torch.cuda.init()'` prints why"
    )


def _driver() -> _Driver | None:
    """Asks NVML, which comes with the driver and works whatever torch was built for."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return None
        version, cuda, gpus = ctypes.create_string_buffer(80), ctypes.c_int(), ctypes.c_uint()
        failed = (
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            or nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
            or nvml.nvmlDeviceGetCount_v2(ctypes.byref(gpus))
        )
        nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return None
    return None if failed else _Driver(version.value.decode(), cuda.value // 1000, gpus.value)


def _is_on_pci_bus() -> bool:
    try:
        return any(
            (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False

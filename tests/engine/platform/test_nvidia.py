"""A GPU that torch cannot use, against a stand-in for NVML and for the PCI bus."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from draftwire.errors import StartupError
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import nvidia
from draftwire_engine.platform.device import rank_devices


def nvml(driver, cuda):
    def writer(value):
        def write(out, *_):
            getattr(out, "_obj", out).value = value
            return 0

        return write

    return SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlShutdown=lambda: 0,
        nvmlSystemGetDriverVersion=writer(driver.encode()),
        nvmlSystemGetCudaDriverVersion=writer(cuda),
        nvmlDeviceGetCount_v2=writer(1),
    )


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def build(torch_cuda, library, pci=("0x10de", "0x030200")):
        def load(name):
            if library is None:
                raise OSError(name)
            return library

        (slot := tmp_path / "0000:01:00.0").mkdir()
        for name, value in zip(("vendor", "class"), pci, strict=True):
            (slot / name).write_text(f"{value}\n")
        monkeypatch.setattr(nvidia, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1 if torch_cuda and library else 0)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return build


@pytest.mark.parametrize(
    ("torch_cuda", "library", "words"),
    [
        (None, nvml("580.65", 13000), "built without CUDA, so install"),
        ("13.0", nvml("570.86", 12080), "570.86 is too old for torch's CUDA 13.* 580 or later"),
        ("13.0", None, "no NVIDIA driver answers"),
        ("13.0", SimpleNamespace(nvmlInit_v2=lambda: 9), "no NVIDIA driver answers"),
        ("13.2", nvml("580.65", 13000), "CUDA does not start"),
    ],
)
def test_auto_warns_and_cuda_is_refused_with_the_cause(machine, caplog, torch_cuda, library, words):
    machine(torch_cuda, library)
    assert rank_devices(EngineOptions(device="auto"), 1) == ["cpu"]
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert nvidia.unusable_gpu() in record.message
    with pytest.raises(StartupError, match=words):
        rank_devices(EngineOptions(device="cuda"), 1)


@pytest.mark.parametrize(
    ("options", "visible"),
    [({"device": "cpu"}, "0"), ({"kernels": "reference"}, "0"), ({}, ""), ({}, "-1")],
)
def test_a_cpu_that_was_asked_for_is_silent(machine, monkeypatch, caplog, options, visible):
    machine(None, nvml("580.65", 13000))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert rank_devices(EngineOptions(**{"device": "auto"} | options), 1) == ["cpu"]
    assert not caplog.records


def test_a_wrong_cuda_visible_devices_is_named(machine, monkeypatch):
    machine("13.0", nvml("580.65", 13000))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "CUDA_VISIBLE_DEVICES=3" in nvidia.unusable_gpu()


@pytest.mark.parametrize("pci", [("0x8086", "0x030000"), ("0x10de", "0x060400")])
def test_other_pci_devices_are_no_gpu(machine, pci):
    machine(None, None, pci)
    assert nvidia.unusable_gpu() is None

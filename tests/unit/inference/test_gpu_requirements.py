"""GPU errors, against a stub of the driver library."""

import subprocess

import pytest

from fewsight import FewsightError
from fewsight.inference import runtime
from fewsight.inference.backends import create_backend, cuda_driver, gpu_requirements

DRIVER_SOURCE = """
#include <stdlib.h>
#include <string.h>
static int read_setting(const char *name) { return atoi(getenv(name)); }
int cuInit(int flags) { return read_setting("STUB_INIT_STATUS"); }
int cuDriverGetVersion(int *version) { *version = read_setting("STUB_VERSION"); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int length, int device) { strncpy(name, "Stub GPU", length); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? read_setting("STUB_CAPABILITY") / 10 : read_setting("STUB_CAPABILITY") % 10;
    return 0;
}
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "unsupported driver combination"; return 0; }
"""


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda-stub.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=DRIVER_SOURCE, text=True, check=True)
    return str(path)


@pytest.fixture
def configure_driver(driver_library, monkeypatch):
    def configure(init_status=0, version=13000, capability=86, has_gpu_build=True):
        for name, value in {"INIT_STATUS": init_status, "VERSION": version, "CAPABILITY": capability}.items():
            monkeypatch.setenv(f"STUB_{name}", str(value))
        monkeypatch.setattr(cuda_driver, "_DRIVER_LIBRARY", driver_library)
        monkeypatch.setattr(runtime, "CUDA_VERSION", "13.0")
        monkeypatch.setattr(runtime, "get_available_providers", lambda: [runtime.CUDA_PROVIDER] * has_gpu_build)

    return configure


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_status": 803}, "cuInit failed with status 803 (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: unsupported driver"),
        (
            {"version": 12040},
            "supports CUDA 12.4, but this ONNX Runtime uses CUDA 13. Upgrade the driver to release 580",
        ),
        (
            {"capability": 61},
            "Stub GPU has compute capability 6.1, but this ONNX Runtime uses CUDA 13, which needs 7.5",
        ),
        ({"has_gpu_build": False}, "reinstall onnxruntime-gpu"),
    ],
    ids=["cuInit", "driver version", "compute capability", "CPU wheel"],
)
def test_unusable_gpu_is_error_for_cuda_and_warning_for_auto(
    configure_driver, write_channel_mean_model, caplog, settings, message
):
    configure_driver(**settings)
    with pytest.raises(FewsightError, match="--device cpu") as raised:
        create_backend(write_channel_mean_model(), ["embeddings"], device="cuda")
    assert message in str(raised.value)
    assert create_backend(write_channel_mean_model(), ["embeddings"], device="auto").name == "CPUExecutionProvider"
    assert [record.levelname for record in caplog.records if message in record.message] == ["WARNING"]


@pytest.mark.parametrize(("vendor_id", "warning_count"), [("0x10de", 1), ("0x8086", 0)], ids=["NVIDIA", "Intel"])
def test_missing_driver_warns_under_auto_only_with_nvidia_hardware(
    write_channel_mean_model, tmp_path, monkeypatch, caplog, vendor_id, warning_count
):
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/vendor").write_text(f"{vendor_id}\n")
    monkeypatch.setattr(gpu_requirements, "_PCI_DEVICES_DIRECTORY", tmp_path)
    monkeypatch.setattr(cuda_driver, "_DRIVER_LIBRARY", "libabsent.so")
    assert create_backend(write_channel_mean_model(), ["embeddings"], device="auto").name == "CPUExecutionProvider"
    assert caplog.text.count("no NVIDIA driver was found") == warning_count
    for device in ("cuda", "tensorrt"):
        with pytest.raises(FewsightError, match=r"no NVIDIA driver.*nvidia-smi.*--device cpu"):
            create_backend(write_channel_mean_model(), ["embeddings"], device=device)


def test_tensorrt_of_other_major_version_is_named(configure_driver, write_channel_mean_model, tmp_path, monkeypatch):
    configure_driver()
    (tmp_path / "tensorrt-99.1.dist-info").mkdir()
    (tmp_path / "tensorrt-99.1.dist-info/METADATA").write_text("Name: tensorrt\nVersion: 99.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpu_requirements, "_TENSORRT_MAJOR_VERSION", 98)  # The host may have a real TensorRT.
    with pytest.raises(FewsightError, match=r"needs TensorRT 98 .*TensorRT 99\.1 is installed.*--device cuda"):
        create_backend(write_channel_mean_model(), ["embeddings"], device="tensorrt")

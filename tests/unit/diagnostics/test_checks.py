import json
import re
import socket
import sys

import pytest

from fewsight.config.detector import DetectorConfig
from fewsight.config.model import ModelConfig
from fewsight.config.schema import CameraSettings
from fewsight.config.settings import Settings
from fewsight.diagnostics.checks import run_checks
from fewsight.diagnostics.environment import check_environment
from fewsight.diagnostics.model_checks import check_recognition
from fewsight.diagnostics.ports import check_ports
from fewsight.diagnostics.state import check_state_directory
from fewsight.inference import runtime
from fewsight.inference.backends import cuda_driver, gpu_requirements
from fewsight.server.subprocess import reserve_ports
from fewsight.storage.state_directory import lock_state_directory


def index_by_name(results):
    return {result.name: result for result in results}


def reserve_addresses():
    frames_port, results_port, http_port = reserve_ports(3)
    return [f"sub+bind:tcp://127.0.0.1:{frames_port}"], f"tcp://127.0.0.1:{results_port}", f"127.0.0.1:{http_port}"


@pytest.fixture
def run_doctor(cli):
    frame_endpoints, results_address, http_address = reserve_addresses()
    address_options = ["--frames", *frame_endpoints, "--results", results_address, "--http", http_address]
    return lambda *arguments, **options: cli("doctor", *address_options, *arguments, **options).stdout


def test_doctor_working_installation_passes_every_check(run_doctor, gallery):
    report = json.loads(run_doctor("--gallery", gallery, "--json"))
    details = {check["check"]: check["detail"] for check in report["checks"] if check["status"] == "ok"}
    assert report["ok"]
    assert len(details) == len(report["checks"])
    assert {"ONNX Runtime", "OpenCV", "PyAV", "C++ extension", "GPU", "model", "state", "--http"} < details.keys()
    assert details["gallery"] == "4 classes, 12 images"


def test_doctor_broken_library_and_config_still_runs_other_checks(run_doctor, tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    (tmp_path / "site.toml").write_text("[cameras.door]\nfnd = 'motion'")
    python_path = ":".join([str(tmp_path), *sys.path])
    report = run_doctor("--config", tmp_path / "site.toml", status=1, env={"PYTHONPATH": python_path})
    assert re.search(r"failed +OpenCV +ImportError: libGL.*\n.*install only opencv-python-headless", report)
    assert re.search(r"failed +settings .*did you mean find", report)
    assert re.search(r"skipped +model(.*\n)+ok +--results", report)


def test_run_checks_unknown_detector_name_fails_settings(gallery):
    settings = Settings(gallery, cameras={"belt": CameraSettings(find="motoin")})
    result = index_by_name(run_checks(lambda: settings, *reserve_addresses(), has_gallery=True))["settings"]
    assert result.status == "failed"
    assert "cameras.belt.find is 'motoin'" in result.detail


def test_check_environment_conflicting_wheels_and_missing_extension_fail(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu", "opencv_python"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delattr("fewsight.imaging._ops")
    monkeypatch.setitem(sys.modules, "fewsight.imaging._ops", None)
    remedies = {result.name: result.remedy for result in check_environment() if result.status == "failed"}
    assert remedies.keys() == {"ONNX Runtime", "OpenCV", "C++ extension"}
    assert "pip uninstall onnxruntime-gpu onnxruntime`" in remedies["ONNX Runtime"]
    assert "pip uninstall opencv-python-headless opencv-python`" in remedies["OpenCV"]


@pytest.mark.parametrize(
    ("overrides", "name", "status", "detail"),
    [
        pytest.param({"model": ModelConfig("missing.onnx")}, "model", "failed", "no model at", id="no model"),
        pytest.param({"model": ModelConfig(device="cuda")}, "GPU", "failed", "nvidia-smi", id="no GPU"),
        pytest.param({"find": "missing.onnx"}, "finder", "failed", "no detector at", id="no detector"),
        pytest.param(
            {"find": "motion", "detector": DetectorConfig(threshold=0.5)}, "finder", "failed", "no effect", id="unused"
        ),
        pytest.param({}, "gallery", "warning", "truncated.jpg", id="damaged image"),
    ],
)
def test_check_recognition_problem_is_reported(mutable_gallery, monkeypatch, overrides, name, status, detail):
    monkeypatch.setattr(cuda_driver, "_DRIVER_LIBRARY", "libmissing.so")
    (mutable_gallery / "gear/truncated.jpg").write_bytes(b"\xff\xd8")
    result = index_by_name(check_recognition(Settings(mutable_gallery, **overrides), has_gallery=True))[name]
    assert result.status == status
    assert detail in result.detail


@pytest.mark.parametrize(
    ("driver_response", "has_hardware", "status", "detail"),
    [
        pytest.param(cuda_driver.DriverNotFoundError("no driver"), False, "ok", "runs on the CPU", id="no GPU"),
        pytest.param(cuda_driver.DriverNotFoundError("no driver"), True, "warning", "--gpus all", id="no driver"),
        pytest.param(cuda_driver.CudaError("cuInit failed"), False, "failed", "cuInit failed.*render", id="cuInit"),
        pytest.param(cuda_driver.GpuInfo("GPU", (8, 6), (12, 4)), True, "failed", "CUDA 12.4", id="old driver"),
        pytest.param(cuda_driver.GpuInfo("GPU", (6, 1), (13, 0)), True, "failed", "capability 6.1", id="old GPU"),
    ],
)
def test_check_recognition_auto_device_reports_gpu_cause(
    tmp_path, monkeypatch, driver_response, has_hardware, status, detail
):
    def query_gpu():
        if isinstance(driver_response, Exception):
            raise driver_response
        return driver_response

    monkeypatch.setattr(gpu_requirements, "query_gpu", query_gpu)
    monkeypatch.setattr("fewsight.diagnostics.model_checks.has_nvidia_hardware", lambda: has_hardware)
    monkeypatch.setattr(runtime, "CUDA_VERSION", "13.0")
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [runtime.CUDA_PROVIDER])
    result = index_by_name(check_recognition(Settings(tmp_path), has_gallery=False))["GPU"]
    assert result.status == status
    assert re.search(detail, result.detail)


@pytest.mark.parametrize(("name", "status"), [(".", "warning"), ("missing", "failed")], ids=["empty", "missing"])
def test_check_recognition_gallery_without_classes_is_reported(tmp_path, name, status):
    settings = Settings(tmp_path / name, ModelConfig(device="cpu"))
    assert index_by_name(check_recognition(settings, has_gallery=True))["gallery"].status == status


def test_check_state_directory_unused_passes_and_creates_nothing(gallery, tmp_path):
    for directory in (tmp_path, tmp_path / "new/state"):
        assert check_state_directory(Settings(gallery, state=directory), has_gallery=True).status == "ok"
    assert list(tmp_path.iterdir()) == []


def test_check_state_directory_warns_only_while_locked(gallery, tmp_path):
    settings = Settings(gallery, state=tmp_path)
    with lock_state_directory(tmp_path):
        result = check_state_directory(settings, has_gallery=True)
    assert result.status == "warning"
    assert "another daemon is using" in result.detail
    assert check_state_directory(settings, has_gallery=True).status == "ok"


@pytest.mark.parametrize(
    ("name", "detail"),
    [(".", "settings.json"), ("settings.json/state", "not a writable directory")],
    ids=["invalid settings", "not a directory"],
)
def test_check_state_directory_unusable_fails(gallery, tmp_path, name, detail):
    (tmp_path / "settings.json").write_text("{")
    result = check_state_directory(Settings(gallery, state=tmp_path / name), has_gallery=True)
    assert result.status == "failed"
    assert detail in result.detail


def test_check_ports_used_duplicate_or_invalid_address_fails():
    frame_endpoints, results_address, http_address = reserve_addresses()
    with socket.create_server(("127.0.0.1", int(http_address.rpartition(":")[2]))):
        results = index_by_name(check_ports([f"pull+bind:{results_address}"], results_address, http_address))
    assert [results[flag].status for flag in ("--http", "--frames", "--results")] == ["failed", "ok", "failed"]
    assert "another port with --http" in results["--http"].remedy
    assert [result.status for result in check_ports(frame_endpoints, "5556", "5580")] == ["failed", "ok", "failed"]

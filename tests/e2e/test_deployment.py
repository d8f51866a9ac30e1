import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from fewsight.cli import app

ROOT = Path(__file__).parents[2]
UNIT = (ROOT / "deploy/fewsight.service").read_text()
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
ELF_MACHINE_OFFSET, ELF_MACHINE_AARCH64 = 18, 183


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(re.findall(r"^ExecStart=\S+ (.*) \$SERVE_OPTIONS", UNIT, re.M)[0].split(), id="systemd"),
        pytest.param(json.loads(re.findall(r"^CMD (.*)", DOCKERFILE, re.M)[0]), id="Docker"),
    ],
)
def test_serve_deployed_arguments_are_accepted(arguments):
    command, *options = arguments
    parameters = typer.main.get_command(app).commands[command].make_context(command, options).params
    assert [Path(parameters[name]).name for name in ("gallery_directory", "state_directory")] == ["gallery", "state"]


def test_systemd_unit_passes_verification(tmp_path):
    unit_path = tmp_path / "fewsight.service"
    unit_path.write_text(UNIT.replace("/opt/fewsight/bin/fewsight", sys.executable))  # The program must exist.
    process = subprocess.run([require_program("systemd-analyze"), "verify", unit_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "fewsight.service" not in process.stderr  # A misspelled key is only a warning.


@pytest.mark.parametrize("groups", ["", "video:x:44:\nrender:x:104:alice\n"], ids=["groups missing", "groups present"])
def test_sysusers_file_adds_unit_user_to_video_and_render(tmp_path, groups):
    # It changes the owner of the files that it writes, which needs root or a user namespace.
    if subprocess.run(["unshare", "--map-root-user", "true"], capture_output=True).returncode:
        pytest.skip("cannot create a user namespace here")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/group").write_text(groups)
    command = [require_program("systemd-sysusers"), f"--root={tmp_path}", ROOT / "deploy/fewsight.sysusers"]
    subprocess.run(["unshare", "--map-root-user", *command], check=True)
    entries = [line.split(":") for line in (tmp_path / "etc/group").read_text().splitlines()]
    (user,) = re.findall(r"^User=(.*)", UNIT, re.M)
    assert {name for name, _, _, members in entries if user in members.split(",")} == {"video", "render"}
    assert re.findall(r"^SupplementaryGroups=(.*)", UNIT, re.M) == ["video"]  # A missing group would fail the unit.


def test_cpp_ops_compile_for_aarch64(tmp_path):
    """The bindings are excluded, because they need the headers of an ARM Python."""
    sources = [path for path in (ROOT / "cpp_ops").glob("*.cpp") if path.name != "bindings.cpp"]
    flags = ["-std=c++17", "-O3", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,--no-undefined"]
    subprocess.run([require_program("aarch64-linux-gnu-g++"), *flags, *sources, "-o", tmp_path / "ops.so"], check=True)
    assert (tmp_path / "ops.so").read_bytes()[ELF_MACHINE_OFFSET] == ELF_MACHINE_AARCH64


def test_install_script_without_onnx_runtime_fails(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    process = subprocess.run([ROOT / "deploy/install-keeping-runtime", tmp_path], capture_output=True, text=True)
    assert process.returncode == 1
    assert "First install a working ONNX Runtime" in process.stderr


def test_install_hints_never_name_fewsight_on_an_index():
    """A package called fewsight on an index is not this project, so every hint must install from the checkout."""
    patterns = ("*.md", "docs/*.md", "deploy/*", "engine/**/*.py", "exporters/**/*.py", "benchmarks/**/*.py")
    texts = {path: path.read_text() for pattern in patterns for path in ROOT.glob(pattern)}
    hint_pattern = re.compile(r"""pip install (-\S+ )*["']?fewsight\b|\bfewsight\[\w""")
    assert sum("pip install" in text for text in texts.values()) > 5
    assert [path for path, text in texts.items() if hint_pattern.search(text)] == []


def test_pin_lower_bounds_pins_every_dependency():
    command = [sys.executable, ROOT / ".ci/pin_lower_bounds.py", ROOT / "pyproject.toml"]
    pins = dict(line.split("==") for line in subprocess.check_output(command, text=True).splitlines())
    assert {"python", "pybind11", "onnxruntime", "numpy"} < pins.keys()
    assert tuple(map(int, pins["typer"].split("."))) >= (0, 19)  # The first release that accepts Literal options.

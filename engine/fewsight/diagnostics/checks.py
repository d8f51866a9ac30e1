"""Run all of `doctor`'s checks, in dependency order."""

import importlib
from collections.abc import Callable, Iterator, Sequence

from fewsight.config.settings import Settings
from fewsight.diagnostics.environment import check_environment
from fewsight.diagnostics.ports import check_ports
from fewsight.diagnostics.results import REINSTALL_REMEDY, CheckResult, run_check

_ENGINE_MODULES = ("fewsight.server.daemon", "fewsight.web.server", "fewsight.diagnostics.model_checks")


def run_checks(
    load_settings: Callable[[], Settings],
    frame_endpoints: Sequence[str],
    results_address: str,
    http_address: str,
    *,
    has_gallery: bool,
) -> Iterator[CheckResult]:
    """Yield each result when it is ready. `load_settings` is a callable, so that its errors become a result."""
    yield from check_environment()
    engine_result = run_check("engine", _import_engine, f"Fix any failure above. If there is none: {REINSTALL_REMEDY}")
    yield engine_result
    has_engine = engine_result.status == "ok"
    settings_result = run_check("settings", lambda: _check_settings(load_settings(), has_engine=has_engine))
    yield settings_result
    if has_engine and settings_result.status == "ok":
        from fewsight.diagnostics.model_checks import check_recognition
        from fewsight.diagnostics.state import check_state_directory

        settings = load_settings()
        yield from check_recognition(settings, has_gallery=has_gallery)
        yield check_state_directory(settings, has_gallery=has_gallery)
    else:
        for name in ("model", "GPU", "gallery", "state"):
            yield CheckResult(name, "skipped", "it depends on a failed check")
    yield from check_ports(frame_endpoints, results_address, http_address)


def _import_engine() -> str:
    for module_name in _ENGINE_MODULES:
        importlib.import_module(module_name)
    return "imports"


def _check_settings(settings: Settings, *, has_engine: bool) -> str:
    if has_engine:  # The registry imports OpenCV and ONNX Runtime.
        from fewsight.detection.registry import check_detector_names

        check_detector_names(settings)
    return f"valid, with the cameras {', '.join(settings.cameras)}" if settings.cameras else "valid"

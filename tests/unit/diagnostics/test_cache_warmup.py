import re
import sqlite3
from contextlib import closing

import cv2

import fewsight
from fewsight.cli import app
from fewsight.diagnostics.ports import check_ports
from fewsight.server.subprocess import start_daemon


def describe_cache(cache_directory):
    """Return the model files and the number of embeddings."""
    with closing(sqlite3.connect(next(cache_directory.glob("embeddings/*.sqlite")))) as database:
        # Shorter values are file digests, which are stored only after a file has stopped changing.
        (embedding_count,) = database.execute("SELECT count(*) FROM entries WHERE length(value) > 1000").fetchone()
    return sorted(cache_directory.rglob("*.onnx")), embedding_count


def find_kernel_files(numba_log, action_pattern):
    return set(re.findall(rf"\[cache\] data (?:{action_pattern}) (?:from|to) '(.*)'", numba_log))


def test_serve_after_prepare_downloads_embeds_and_compiles_nothing(cli, gallery, tmp_path, monkeypatch, capfd):
    cache_directory = tmp_path / "cache"
    for name, value in {"FEWSIGHT_CACHE": cache_directory, "NUMBA_DEBUG_CACHE": 1, "PYTHONUNBUFFERED": 1}.items():
        monkeypatch.setenv(name, str(value))
    prepared_kernels = find_kernel_files(cli("prepare", "--gallery", gallery).stdout, "loaded|saved")
    prepared_cache = describe_cache(cache_directory)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    (tmp_path / "site.toml").write_text("[cameras.belt]\nfind = 'motion'")
    image = cv2.imread(str(next((gallery / "gear").iterdir())))
    with (
        start_daemon("--gallery", gallery, "--config", tmp_path / "site.toml") as daemon,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=60) as results,
        fewsight.Camera("till", daemon.lossless_endpoint) as camera,
    ):
        for boxes in (None, [(0, 0, image.shape[1], image.shape[0])]):
            camera.send(image, boxes=boxes)
            assert next(results)["objects"][0]["label"] == "gear"
        port_results = check_ports([daemon.live_endpoint], daemon.results_address, f"127.0.0.1:{daemon.http_port}")
        assert [result.status for result in port_results] == ["warning"] * 3

    numba_log = capfd.readouterr().out
    assert not find_kernel_files(numba_log, "saved")
    # The cache may also hold kernels that other tests compiled, so check that `prepare` requested each one.
    assert set() < find_kernel_files(numba_log, "loaded") <= prepared_kernels
    assert describe_cache(cache_directory) == prepared_cache


def test_prepare_without_gallery_succeeds(caplog):
    app(["prepare"], standalone_mode=False)
    assert "prepared for" in caplog.text

from contextlib import closing

import pytest

import fewsight
from fewsight.bench.load_generator import LoadClient, LoadSpec, measure_load
from fewsight.server.subprocess import start_daemon
from tests.helpers.peers import render_jpeg

PAYLOADS = [render_jpeg("gear"), render_jpeg("bolt")]


@pytest.fixture(scope="module")
def daemon(gallery):
    with start_daemon("--gallery", gallery) as daemon:
        yield daemon


@pytest.fixture
def results(daemon):
    with fewsight.Subscriber(daemon.results_address, events=False, timeout=0.3) as subscriber:
        yield subscriber


def test_measure_load_open_loop_offers_total_fps_from_every_camera(daemon, results):
    spec = LoadSpec(PAYLOADS, camera_count=2)
    load_result = measure_load(daemon.live_endpoint, daemon.results_address, spec, 1, total_fps=20)
    assert load_result.offered_fps == pytest.approx(20, abs=2)
    assert 0 < load_result.p50_ms <= load_result.p99_ms
    assert len({result["camera"] for result in results}) == 2


def test_load_client_second_run_continues_the_streams(daemon, results):
    spec = LoadSpec(PAYLOADS, is_triggered=True)
    with closing(LoadClient(daemon.lossless_endpoint, daemon.results_address, spec)) as client:
        result_counts = [client.run(0.1, max_in_flight=2, warm_up_s=0).total_result_count for _ in range(2)]
    sequences, triggers = zip(*((result["seq"], result["trigger"]) for result in results), strict=True)
    assert sequences == triggers == tuple(range(len(sequences)))
    assert min(result_counts) >= 2
    assert sum(result_counts) < len(sequences)  # Probe frames are not counted.


def test_measure_load_rejected_frame_raises(daemon):
    with pytest.raises(fewsight.FewsightError, match="the server rejected a frame"):
        measure_load(daemon.lossless_endpoint, daemon.results_address, LoadSpec([b"not a JPEG"]), 0.1)

"""Latency from send to result: under light load, beside an expensive camera, and under overload."""

from fewsight.bench.load_generator import LoadSpec
from frames import FRAME_SIZES, create_box_grid, encode_distinct_frames
from harness.benchmark_run import RELEASE, Contestant
from harness.contestants import PLAIN_SCRIPT, start_daemons, start_litserve, start_script
from harness.load import FPS, MEAN_FPS, ServerLoad

CAMERA_FPS = 25
OVERLOAD_CAMERA_COUNT, OVERLOAD_FPS = 4, 600
SHELF_FRAME_SIZE, SHELF_BOXES_PER_ROW, SHELF_FPS = (1280, 720), 16, 5
SHELF_LEAD_S = 0.5  # The shelf camera starts before the triggers, and stops after them.
MIN_FAIRNESS_ROUND_S = 3  # One shelf frame can take seconds on a CPU.
SHELF_OBJECT_RATE = "shelf objects/s"


def measure_latency(run):
    servers = {**start_daemons(run), PLAIN_SCRIPT: start_script(run), **start_litserve(run)}
    for size_name, size in FRAME_SIZES.items():
        spec = LoadSpec(encode_distinct_frames(size))
        _compare_latency(run, f"{size_name} JPEG, 1 camera at {CAMERA_FPS} fps", servers, spec, CAMERA_FPS)


def measure_overload(run):
    servers = {**start_daemons(run), PLAIN_SCRIPT: start_script(run)}
    spec = LoadSpec(encode_distinct_frames(FRAME_SIZES["1080p"]), OVERLOAD_CAMERA_COUNT)
    title = f"1080p JPEG, {OVERLOAD_CAMERA_COUNT} cameras, {OVERLOAD_FPS} fps offered in total"
    _compare_latency(run, title, servers, spec, OVERLOAD_FPS)


def _compare_latency(run, title, servers, spec, total_fps):
    contestants = {name: ServerLoad(run, [server], spec, total_fps=total_fps) for name, server in servers.items()}
    measurements = run.run_interleaved(contestants)
    rows = {}
    for name in measurements:
        summary = measurements.summarize_latencies(name)
        rows[name] = {FPS: measurements.compute_median(name, FPS), **summary}
        for reference_name in (PLAIN_SCRIPT, RELEASE):
            reference = measurements.summarize_latencies(reference_name)
            for percentile in ("p50", "p99"):
                ratio = summary[f"{percentile} ms"] / reference[f"{percentile} ms"]
                rows[name][f"{percentile} x {reference_name}"] = ratio
    run.report(f"{title}, {run.device}", rows)


def measure_fairness(run):
    """Compare the latency of triggered frames on an idle daemon, and beside a camera that sends 256 boxes."""
    trigger_spec = LoadSpec(encode_distinct_frames(FRAME_SIZES["480p"]), is_triggered=True)
    boxes = create_box_grid(SHELF_FRAME_SIZE, SHELF_BOXES_PER_ROW)
    shelf_spec = LoadSpec(encode_distinct_frames(SHELF_FRAME_SIZE), header={"boxes": boxes}, camera_fps=SHELF_FPS)
    contestants = {}
    for name, daemon in start_daemons(run).items():
        contestants[f"{name}, idle"] = ServerLoad(run, [daemon], trigger_spec, total_fps=CAMERA_FPS)
        contestants[f"{name}, loaded"] = _combine_loads(
            ServerLoad(run, [daemon], trigger_spec, total_fps=CAMERA_FPS),
            ServerLoad(run, [daemon], shelf_spec, total_fps=SHELF_FPS, max_warm_up_s=SHELF_LEAD_S / 2),
            len(boxes),
        )
    measurements = run.run_interleaved(contestants, max(run.round_s, MIN_FAIRNESS_ROUND_S))
    rows = {}
    for key in measurements:
        summary = measurements.summarize_latencies(key)
        idle_summary = measurements.summarize_latencies(key.replace("loaded", "idle"))
        rows[key] = {
            **summary,
            "p99 x idle": summary["p99 ms"] / idle_summary["p99 ms"],
            SHELF_OBJECT_RATE: measurements.compute_median(key, SHELF_OBJECT_RATE),
        }
    title = f"480p triggers at {CAMERA_FPS} fps, beside a camera with {len(boxes)} boxes at {SHELF_FPS} fps"
    run.report(f"{title}, {run.device}", rows)


def _combine_loads(trigger_load, shelf_load, box_count):
    def prepare():
        trigger_load.prepare()
        shelf_load.prepare()

    def measure(duration_s):
        shelf_load.start(duration_s + SHELF_LEAD_S, warm_up_s=SHELF_LEAD_S)
        trigger_load.start(duration_s, warm_up_s=SHELF_LEAD_S)
        return {**trigger_load.finish(), SHELF_OBJECT_RATE: box_count * shelf_load.finish()[MEAN_FPS]}

    return Contestant(measure, prepare)

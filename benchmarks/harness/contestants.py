"""Start the servers that a case compares. They run until the end of the case."""

import importlib.util

from frames import create_grocery_gallery
from harness.servers import Daemon, LitServeServer, start_plain_script

PLAIN_SCRIPT, SCRIPT_COPIES, LITSERVE = "plain script", "script per core", "LitServe"

_GPU_MAX_IN_FLIGHT = 512
_MAX_IN_FLIGHT_PER_CORE = 8


def start_daemons(run, *options, gallery_directory=None, model=None, device=None, cpu_ids=None):
    """Return one daemon for each checkout, by contestant name."""
    arguments = gallery_directory or create_grocery_gallery(), model or run.model_path, device or run.device, *options
    return {
        name: run.stack.enter_context(Daemon(checkout, *arguments, cpu_ids=cpu_ids))
        for name, checkout in run.checkouts.items()
    }


def start_script(run, *, gallery_directory=None, is_single_threaded=False):
    gallery_directory = gallery_directory or create_grocery_gallery()
    script = start_plain_script(gallery_directory, run.model_path, run.device, is_single_threaded=is_single_threaded)
    return run.stack.enter_context(script)


def start_litserve(run):
    """Return LitServe by contestant name, or an empty dict if it is not installed."""
    if not importlib.util.find_spec("litserve"):
        print('  LitServe is skipped, because it is not installed: pip install -e ".[benchmarks]"')
        return {}
    return {LITSERVE: run.stack.enter_context(LitServeServer(run.model_path, run.device, run.core_count))}


def compute_max_in_flight(device, core_count):
    """Return a number of outstanding frames that saturates a daemon."""
    return _MAX_IN_FLIGHT_PER_CORE * core_count if device == "cpu" else _GPU_MAX_IN_FLIGHT

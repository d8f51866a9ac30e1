"""Cut the power of a daemon's host, and print how long its clients take to recover once it is back.

Run it in a new network namespace. The host is a second namespace behind a veth pair. A power loss deletes the pair
before it kills the process, so that no FIN or RST reaches the clients.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time

import zmq

import fewsight
from fewsight.server.ingest import FrameReceiver
from fewsight.server.publisher import MessagePublisher
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.curve_auth import CurveAuthConfig

CLIENT_IP, HOST_IP = "10.77.0.1", "10.77.0.2"
RESULTS_ADDRESS = f"tcp://{HOST_IP}:5556"
ENDPOINTS = {"live": f"sub+bind:tcp://{HOST_IP}:5555", "lossless": f"pull+bind:tcp://{HOST_IP}:5557"}
TIMEOUT_S = 60


def run_ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def run_host(boot_number):
    """Publish a result for each frame, through the daemon's own sockets."""
    print(flush=True)
    input()
    run_ip(f"address add {HOST_IP}/24 dev host", "link set host up")
    context, auth = zmq.Context(), CurveAuthConfig(trusted_network=True)
    publisher = MessagePublisher(context, RESULTS_ADDRESS, auth)

    def publish_results(frames, *_):
        publisher.publish_batch([("result", {"camera": frame.camera, "boot": boot_number}) for frame in frames])

    for endpoint in ENDPOINTS.values():
        receiver = FrameReceiver(context, FrameEndpoint.parse(endpoint), auth)
        arguments = publish_results, lambda: None, threading.Event()
        threading.Thread(target=receiver.run, args=arguments, daemon=True).start()
    print(flush=True)
    sys.stdin.read()


@contextlib.contextmanager
def boot_host(boot_number):
    command = ["unshare", "--net", sys.executable, __file__, str(boot_number)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:
        try:
            host.stdout.readline()
            run_ip(
                f"link add name client type veth peer name host netns {host.pid}",
                f"address add {CLIENT_IP}/24 dev client",
                "link set client up",
            )
            print(file=host.stdin, flush=True)
            host.stdout.readline()
            yield
            run_ip("link delete client")
        finally:
            host.kill()


def send_frames(name):
    camera = fewsight.Camera(name, ENDPOINTS[name])
    while True:
        camera.send(b"payload")
        time.sleep(0.1)


def wait_for_results(subscriber, boot_number):
    """Return the seconds until each camera has a result from this boot."""
    start_time, delays_s = time.monotonic(), {}
    for result in itertools.takewhile(lambda _: len(delays_s) < len(ENDPOINTS), subscriber):
        if result["boot"] == boot_number:
            delays_s.setdefault(result["camera"], round(time.monotonic() - start_time, 1))
        if time.monotonic() - start_time > TIMEOUT_S:
            break
    return delays_s


def run_clients():
    run_ip("link set lo up")
    with boot_host(1):
        subscriber = fewsight.Subscriber(RESULTS_ADDRESS, timeout=TIMEOUT_S)
        for name in ENDPOINTS:
            threading.Thread(target=send_frames, args=(name,), daemon=True).start()
        assert wait_for_results(subscriber, 1).keys() == ENDPOINTS.keys()
    with boot_host(2):
        print(json.dumps(wait_for_results(subscriber, 2)), flush=True)


if __name__ == "__main__":
    run_host(int(sys.argv[1])) if sys.argv[1:] else run_clients()

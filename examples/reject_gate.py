"""A reject gate that fails safe: an item passes only if an unambiguous answer arrives before the deadline.

Each line of input simulates a light barrier's signal: `python examples/reject_gate.py CAMERA [URL]`.
Wire the gate so that it rejects unless it is told to pass. Then a crash or a broken connection also rejects.
"""

import os
import sys

import httpx2

DEADLINE_MS = 500  # The travel time from the barrier to the gate, less a safety margin.
HTTP_TIMEOUT_S = DEADLINE_MS / 1000 + 0.1


def get_reject_reason(client: httpx2.Client, camera: str) -> str | None:
    """Trigger `camera`, and return why the item must be rejected, or None if it may pass."""
    try:
        answer = client.post("/api/trigger", json={"camera": camera, "deadline_ms": DEADLINE_MS}).json()
    except (httpx2.HTTPError, ValueError) as error:
        return f"no answer ({type(error).__name__})"
    if "error" in answer:
        return answer["error"]
    if answer["status"] != "online":
        return f"the camera is {answer['status']}"
    if answer["duplicate"]:
        return "two cameras have this name"
    if len(answer["objects"]) != 1:
        return f"{len(answer['objects'])} objects in view"
    (item,) = answer["objects"]
    if item.get("unexpected", True):  # The key is absent if the camera has no `expect` setting.
        return item.get("because", "nothing is expected")
    return "it could be something else" if item["ambiguous"] else None


def main(camera: str, url: str = "http://127.0.0.1:5580") -> None:
    token = os.environ.get("FEWSIGHT_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with httpx2.Client(base_url=url, headers=headers, timeout=HTTP_TIMEOUT_S) as client:
        for _ in sys.stdin:
            reason = get_reject_reason(client, camera)
            print(f"reject: {reason}" if reason else "pass", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

import itertools

import pytest

from fewsight.server.camera_status import merge_statuses


@pytest.mark.parametrize(
    ("camera_statuses", "expected"),
    [
        (("online", "online"), "online"),
        (("online", "dark"), "dark"),
        (("dark", "frozen"), "frozen"),
        (("dark", "silent"), "silent"),
        (("online", "frozen", "silent"), "silent"),
    ],
)
def test_merge_statuses_in_any_order_returns_most_severe(camera_statuses, expected):
    for ordered_statuses in itertools.permutations(camera_statuses):
        messages = [
            {"camera": str(index), "status": status, "duplicate": index == 1, "expect": None}
            for index, status in enumerate(ordered_statuses)
        ]
        merged = merge_statuses("booth", messages)
        assert merged == {"camera": "booth", "status": expected, "duplicate": True, "expect": None}

import pytest

from fewsight import BadFrame
from fewsight.core.geometry import check_box_units, compute_relative_shift, expand_to_square


def test_expand_to_square_keeps_center_and_adds_margin():
    assert expand_to_square((10, 20, 110, 60), margin=0.1) == pytest.approx((0, -20, 120, 100))


def test_compute_relative_shift_returns_largest_edge_displacement():
    assert compute_relative_shift((0, 0, 100, 10), (10, 0, 110, 20)) == 0.5


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0.2, 0.3, 0.4, 0.5), (-0.02, 0, 1.04, 0.9)])
def test_check_box_units_normalized_box_raises_and_pixel_boxes_pass(box):
    valid_boxes = [(0, 0, 2, 2), (0.5, 0.5, 90, 1), (0, 0, 0, 0)]
    check_box_units(valid_boxes)
    with pytest.raises(BadFrame, match="boxes must be in pixels"):
        check_box_units([*valid_boxes, box])

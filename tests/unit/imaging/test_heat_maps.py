import numpy as np
import pytest

from fewsight.imaging.heat_maps import draw_heat_map


@pytest.mark.parametrize(
    ("box", "expected_center"),
    [(None, (75, 25)), ((-40, -20, 60, 100), (35, 10)), ((200, 200, 300, 300), None), ((-90, 0, -10, 50), None)],
)
def test_draw_heat_map_colors_only_the_high_patch(box, expected_center):
    heat_map = np.zeros((10, 10), np.uint8)
    heat_map[2, 7] = 255
    red = draw_heat_map(np.zeros((100, 100, 3), np.uint8), heat_map, box)[..., 2]
    if expected_center is None:
        assert not red.any()
    else:
        assert np.argwhere(red).mean(axis=0)[::-1] + 0.5 == pytest.approx(expected_center, abs=1)

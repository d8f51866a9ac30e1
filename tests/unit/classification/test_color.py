import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.classification.color import WHITE_BIN, ColorHistogram, describe_gallery_colors
from fewsight.imaging._ops import THUMBNAIL_SIZE

RED, GREEN, BLUE, GRAY = (190, 40, 30), (40, 170, 50), (30, 50, 160), (110, 110, 110)
levels = st.sampled_from([0, 1, 128, 254, 255])


def draw_thumbnail(object_color, floor_color):
    thumbnail = np.full((THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), floor_color, np.uint8)
    thumbnail[18:38, 14:42] = object_color
    return thumbnail


def compute_histograms(*thumbnails):
    """Return shape (thumbnail_count, histogram_count, COLOR_DIM)."""
    return describe_gallery_colors(np.stack(thumbnails), np.array([0, len(thumbnails)])).images.swapaxes(0, 1)


@given(st.tuples(levels, levels, levels), st.tuples(levels, levels, levels))
def test_histograms_extreme_colors_have_unit_length(object_color, floor_color):
    (histograms,) = compute_histograms(draw_thumbnail(object_color, floor_color))
    np.testing.assert_allclose(np.linalg.norm(histograms, axis=1), 1, atol=1e-4)


def test_object_histogram_ignores_floor_but_not_hue():
    original, other_floor, other_hue = compute_histograms(
        draw_thumbnail(RED, BLUE), draw_thumbnail(RED, GRAY), draw_thumbnail(GREEN, BLUE)
    )[:, ColorHistogram.OBJECT]
    assert original @ other_floor > 0.8
    assert original @ other_hue < 0.2


def test_warm_histogram_matches_warm_light():
    thumbnail = draw_thumbnail((150, 150, 150), BLUE)
    gallery, query = compute_histograms(thumbnail, (thumbnail * (1.15, 1, 0.87)).astype(np.uint8))
    plain, warm = gallery[[ColorHistogram.OBJECT, ColorHistogram.WARM_OBJECT]] @ query[ColorHistogram.OBJECT]
    assert plain < 0.5
    assert warm > 0.95


def test_border_histogram_white_background_is_in_white_bin():
    (histograms,) = compute_histograms(draw_thumbnail(RED, (255, 255, 255)))
    assert histograms[ColorHistogram.BORDER, WHITE_BIN] == pytest.approx(1, abs=0.01)

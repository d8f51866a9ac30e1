"""The kernels of cpp_ops. Each raises ValueError for an argument that is out of bounds."""

from collections.abc import Sequence

from fewsight.core.geometry import Box, Size
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.imaging.image import DecodedImage

THUMBNAIL_SIZE: int

def crop_and_resize(image: DecodedImage, box: Box, out: UInt8Array, allow_padding: bool = False) -> None:
    """Write `box` to `out` as upright RGB, without the GIL. It does not apply `image.to_srgb`."""

def crop_with_thumbnails(
    images: Sequence[DecodedImage], boxes: Sequence[Box], size: Size
) -> tuple[list[UInt8Array], list[UInt8Array]]:
    """Run `crop_and_resize` with padding, then `compute_thumbnail`, for a batch. It releases the GIL once."""

def compute_thumbnail(crop: UInt8Array) -> UInt8Array:
    """Resize an RGB crop to the shape (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)."""

def compute_block_difference(previous: UInt8Array, current: UInt8Array) -> tuple[float, float, float]:
    """Return max_block_diff, mean_block_diff and max_chroma_diff, as frame_difference.hpp defines them."""

def compute_gradient_difference(previous: UInt8Array, current: UInt8Array) -> tuple[float, float]:
    """Return max_gradient_diff and mean_gradient_diff, as frame_difference.hpp defines them."""

def stack_images(images: Sequence[UInt8Array], output: UInt8Array) -> None:
    """Copy the images into the first rows of a contiguous array, with one release of the GIL."""

def compute_dot_product(first: Float32Array, second: Float32Array) -> float:
    """For contiguous vectors. Unlike NumPy, it does not release the GIL."""

def parse_jpeg_header(content: bytes | memoryview) -> tuple[int, int, int, bool, bytes, bytes] | None:
    """Return width, height, component_count, has_multiple_scans, exif and icc_profile; or None if malformed."""

def count_jpeg_scans(content: bytes | memoryview) -> tuple[int, int | None]:
    """Return the number of scans, and the offset just past the end marker if there is one."""

def set_avx2_allowed(is_allowed: bool) -> None:
    """For tests: False selects the portable kernels, which ARM hosts use."""

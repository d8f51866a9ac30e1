"""Fuzz the frame parsers and cpp_ops, built with AddressSanitizer and UBSan. Needs Linux and g++.

python benchmarks/fuzz.py [--minutes 5] [--seed 0]

A case passes if it returns a result or raises the documented error. Any other exception is listed with the seed that
reproduces it. A sanitizer report ends the run, and is followed by that seed.
"""

import argparse
import importlib.util
import io
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random
from types import SimpleNamespace

import msgpack
import numpy as np
from PIL import ExifTags, Image, ImageCms

SOURCES = sorted((Path(__file__).parents[1] / "cpp_ops").glob("*.cpp"))
CHANNEL_COUNTS = {"bgr": 3, "rgb": 3, "bgrx": 4, "gray": 1, "nv12": 1, "yuyv": 2}
EDGE_NUMBERS = [0, -0.0, -1, 0.5, 1e-3, 5e-324, 1e-300, 1e308, -1e308, 2**16, 2**31, 2**63 - 1, math.nan, math.inf]
EDGE_VALUES = [
    *EDGE_NUMBERS,
    None,
    True,
    "",
    "7",
    "jpeg",
    "nv12",
    b"\xff",
    [],
    [[]],
    [1, 2, 3],
    {},
    {"a": 1},
    "x" * 999,
]
SAMPLE_SIZE = (67, 45)
# Cases cycle through this list, so a repeated name gets more of them.
TARGET_SCHEDULE = ["crop", "frame", "imagezmq", "crop_batch", "frame", "jpeg_markers", "difference"]
# pybind11 raises RuntimeError for an attribute that it cannot convert.
ARGUMENT_ERRORS = (ValueError, TypeError, RuntimeError)


def build_sanitized_extension(directory):
    flags = "-std=c++17 -shared -fPIC -g -O2 -ffp-contract=fast -fno-trapping-math -D_GLIBCXX_ASSERTIONS"
    sanitizers = "-fsanitize=address,undefined,float-cast-overflow,float-divide-by-zero -fno-sanitize-recover=all"
    includes = subprocess.check_output([sys.executable, "-m", "pybind11", "--includes"], text=True)
    library = directory / "_ops.so"
    subprocess.run(["g++", *f"{flags} {sanitizers} {includes}".split(), *SOURCES, "-o", library], check=True)
    if b"__ubsan_handle" not in library.read_bytes():
        sys.exit("UBSan is not in the build")


def create_sanitizer_environment():
    # Python links neither library, and the sanitizer must find libstdc++ at startup to intercept exceptions.
    libraries = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    return os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONMALLOC": "malloc",  # Gives payloads redzones too.
        "OPENBLAS_NUM_THREADS": "1",
        "OPENCV_FOR_THREADS_NUM": "1",
    }


def load_extension(directory):
    """Replace the installed extension in this process."""
    spec = importlib.util.spec_from_file_location("fewsight.imaging._ops", directory / "_ops.so")
    ops = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(ops)
    return ops


def create_image(pixels, format, width, height, **attributes):
    """Return the attributes of a DecodedImage that the extension reads."""
    attributes = {"chroma": None, "quarter_turns": 0, "reduction": 1} | attributes
    return SimpleNamespace(pixels=pixels, format=format, width=width, height=height, **attributes)


def read_out_of_bounds(ops):
    """Pass an array that declares one row too many, which the sanitizer must detect."""
    pixels = np.lib.stride_tricks.as_strided(np.zeros((64, 64, 3), np.uint8), (65, 64, 3))
    ops.crop_and_resize(create_image(pixels, "rgb", 64, 65), (0, 0, 64, 65), np.empty((8, 8, 3), np.uint8))


def encode_sample_files():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)).resize(SAMPLE_SIZE)
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "maker", ExifTags.Base.XResolution: 72.0})
    tags = {"exif": exif.tobytes(), "icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
    jpeg_options = ({}, tags, {"progressive": True}, {"restart_marker_rows": 1})
    variants = [("JPEG", mode, options) for mode in ("RGB", "L", "CMYK") for options in jpeg_options]
    variants += [("PNG", mode, options) for mode in ("RGB", "RGBA", "P", "1", "LA", "I;16") for options in ({}, tags)]
    variants += [(format, "RGB", tags) for format in ("WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")]
    for format, mode, options in variants:
        image.convert(mode).save(buffer := io.BytesIO(), format, **options)
        yield buffer.getvalue()


def mutate_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(min(len(content), rng.choice([64, 700, 10**9])) + 1)  # Biased towards the header.
        length = rng.choice([1, 1, 1, 2, 4, 50, len(content)])
        content[start : start + length] = rng.choice([rng.randbytes(min(length, 50)), b"\xff" * 4, b"\0", b""])
    return bytes(content)


def sample_size(rng):
    return rng.choice([1, 2, 3, rng.randint(1, 20), 2 * rng.randint(1, 40), rng.randint(1, 300)])


def sample_box(rng, width, height):
    def sample_interval(size):
        start = rng.choice([0, rng.randrange(size), rng.uniform(0, size), math.nextafter(size, 0)])
        return start, rng.choice([size, size, rng.uniform(start, size), math.nextafter(start, math.inf)])

    (x0, x1), (y0, y1) = sample_interval(width), sample_interval(height)
    box = [x0, y0, x1, y1]
    while rng.random() < 0.2:
        box[rng.randrange(4)] = rng.choice([*EDGE_NUMBERS, width + 1, math.nextafter(height, math.inf)])
    return box


def sample_layout(rng, array):
    """Return the same values with other strides. Unless it is padded, the array ends where its allocation does."""
    layouts = [
        lambda: array.copy(),
        lambda: array[::-1].copy()[::-1],
        lambda: np.pad(array, ((0, 0), (rng.randint(1, 9), 0), (0, 0)))[:, -array.shape[1] :],
        lambda: np.repeat(array, 2, axis=0)[1::2],
        lambda: np.repeat(array, 2, axis=1)[:, ::2],
        lambda: array[:, ::-1].copy()[:, ::-1],
        lambda: np.asfortranarray(array),
        lambda: array.astype(np.int16),
    ]
    return rng.choices(layouts, [16, 8, 8, 8, 1, 1, 1, 1])[0]()


def sample_noise(rng, *shape):
    return np.frombuffer(rng.randbytes(math.prod(shape)), np.uint8).reshape(shape)


def sample_raw_frame(rng, format):
    """Return pixels, width and height."""
    width, height = sample_size(rng), sample_size(rng)
    if rng.random() < 0.002:
        width, height = rng.choice([(2**16, 2), (2, 2**16), (1920, 1080)])
    row_count = height * 3 // 2 if format == "nv12" else height
    return sample_noise(rng, row_count, width, CHANNEL_COUNTS[format]), width, height


def sample_chroma(rng, width, height):
    shape = [rng.choice([size, (size + 1) // 2] * 5 + [size // 2, size + 1]) for size in (height, width)]
    plane_count, channel_count = rng.choice([(2, 1), (1, 2)] * 9 + [(0, 1), (1, 1), (2, 2), (3, 1)])
    planes = tuple(sample_layout(rng, sample_noise(rng, *shape, channel_count)) for _ in range(plane_count))
    weights = [rng.choice(EDGE_NUMBERS) if rng.random() < 0.05 else rng.uniform(0, 0.3) for _ in range(2)]
    return planes, *weights, rng.random() < 0.5


def sample_image(rng):
    """Return an image, with an invalid attribute in some cases, and a box."""
    format = rng.choice([*CHANNEL_COUNTS, "yuv", "yuv"])
    pixels, width, height = sample_raw_frame(rng, "gray" if format == "yuv" else format)
    chroma = sample_chroma(rng, width, height) if format == "yuv" else None
    quarter_turns, reduction = rng.choice([0, 0, 0, 1, 2, 3]), rng.choice([1, 1, 1, 2, 8])
    upright_size = (height, width) if quarter_turns % 2 else (width, height)
    width, height = (size * reduction - rng.randrange(reduction) for size in upright_size)
    image = create_image(pixels, format, width, height, chroma=chroma, quarter_turns=quarter_turns, reduction=reduction)
    if rng.random() < 0.1:
        setattr(image, rng.choice(list(vars(image))), rng.choice([*EDGE_VALUES, *CHANNEL_COUNTS, "yuv"]))
    return image, sample_box(rng, width, height)


class FuzzTargets:
    """Each `fuzz_` method takes a random generator, and returns whether its input was accepted."""

    def __init__(self, ops):
        from fewsight.core.errors import BadFrame
        from fewsight.transport import codec

        assert sys.modules["fewsight.imaging.image"]._ops is ops
        self._ops, self._frame_error, self._codec = ops, BadFrame, codec
        self._files = list(encode_sample_files())
        self._jpegs = [content for content in self._files if content.startswith(b"\xff\xd8")]

    def fuzz_crop(self, rng):
        (image, box), allow_padding = sample_image(rng), rng.random() < 0.5
        expected = np.empty((sample_size(rng), sample_size(rng), 3), np.uint8)
        actual = sample_layout(rng, expected) if rng.random() < 0.1 else expected.copy()
        try:
            self._ops.set_avx2_allowed(True)
            self._ops.crop_and_resize(image, box, expected, allow_padding)
            image.pixels = sample_layout(rng, image.pixels)
            self._ops.set_avx2_allowed(rng.random() < 0.5)
            self._ops.crop_and_resize(image, box, actual, allow_padding)
        except ARGUMENT_ERRORS:
            return False
        assert np.array_equal(actual, expected), "the strides or the instruction set changed the result"
        if image.format not in ("nv12", "yuyv", "yuv"):
            assert image.pixels.min() <= actual.min() <= actual.max() <= image.pixels.max()
        return True

    def fuzz_crop_batch(self, rng):
        cases = [sample_image(rng) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
        images, boxes = [image for image, _ in cases], [box for _, box in cases][: 1 if rng.random() < 0.05 else None]
        size = [rng.choice([0, -1, 2**21, 0.5]) if rng.random() < 0.02 else sample_size(rng) for _ in range(2)]
        try:
            crops, thumbnails = self._ops.crop_with_thumbnails(images, boxes, size)
        except ARGUMENT_ERRORS:
            return False
        for image, box, crop, thumbnail in zip(images, boxes, crops, thumbnails, strict=True):
            self._ops.crop_and_resize(image, box, expected := np.empty_like(crop), allow_padding=True)
            assert np.array_equal(crop, expected)
            assert np.array_equal(thumbnail, self._ops.compute_thumbnail(crop))
        return True

    def fuzz_difference(self, rng):
        size = self._ops.THUMBNAIL_SIZE
        shapes = [(size, size, 3)] * 8 + [(size, size - 1, 3), (size * size, 3, 1), (1, 1, 3), (size, size, 4)]
        previous, current = (sample_noise(rng, *rng.choice(shapes)) for _ in range(2))
        if rng.random() < 0.2:  # The largest possible differences.
            previous, current = previous // 128 * 255, 255 - current // 128 * 255
        arguments = [sample_layout(rng, array) if rng.random() < 0.2 else array for array in (previous, current)]
        for function in (self._ops.compute_block_difference, self._ops.compute_gradient_difference):
            try:
                statistics = function(*arguments)
            except ARGUMENT_ERRORS:
                return False
            assert statistics == function(current, previous)
            assert all(0 <= value <= 2 * 255 for value in statistics)
        return True

    def fuzz_jpeg_markers(self, rng):
        # An array, because a bytes object has a terminating zero that would hide an overrun of one byte.
        content = np.frombuffer(mutate_bytes(rng, rng.choice(self._jpegs)), np.uint8).copy()
        header = self._ops.parse_jpeg_header(content)
        scan_count, end_offset = self._ops.count_jpeg_scans(content)
        assert end_offset is None or content[end_offset - 2 : end_offset].tobytes() == b"\xff\xd9"
        assert header is None or scan_count > 0
        return header is not None

    def fuzz_frame(self, rng):
        format = rng.choice(["jpeg"] * 6 + list(CHANNEL_COUNTS))
        pixels, width, height = (None, *SAMPLE_SIZE) if format == "jpeg" else sample_raw_frame(rng, format)
        header = {"seq": 1, "time": 2.5, "format": format, "trigger": rng.choice([None, "a", 3])}
        if pixels is not None or rng.random() < 0.2:
            header |= {"width": width, "height": height}
        if rng.random() < 0.5:
            header["boxes"] = [sample_box(rng, width, height) for _ in range(rng.randrange(4))]
        if rng.random() < 0.3:
            header[rng.choice([*header, "boxes", "other", 1])] = rng.choice(EDGE_VALUES)
        packed = msgpack.packb(header if rng.random() < 0.97 else rng.choice(EDGE_VALUES))
        return self._process_message(rng, self._codec.parse_frame, [b"door", packed, self._sample_payload(rng, pixels)])

    def fuzz_imagezmq(self, rng):
        header, pixels = {"msg": "door"}, None
        if rng.random() < 0.7:
            pixels = sample_noise(rng, sample_size(rng), sample_size(rng), *rng.choice([(), (1,), (2,), (3,), (4,)]))
            header |= {"dtype": "uint8", "shape": list(pixels.shape)}
            if rng.random() < 0.2:
                header["shape"][rng.randrange(pixels.ndim)] = rng.choice([*EDGE_VALUES, 10**400])
        if rng.random() < 0.2:
            header[rng.choice(list(header))] = rng.choice([*EDGE_VALUES, "\ud800"])
        packed = json.dumps(header, default=str).encode()
        return self._process_message(rng, self._codec.parse_imagezmq_frame, [packed, self._sample_payload(rng, pixels)])

    def _sample_payload(self, rng, pixels):
        if pixels is not None:
            return pixels.tobytes()
        content = rng.choice(self._files)
        return mutate_bytes(rng, content) if rng.random() < 0.7 else content

    def _process_message(self, rng, parse, parts):
        if rng.random() < 0.2:
            index = rng.randrange(len(parts))
            parts[index] = mutate_bytes(rng, parts[index])
        if rng.random() < 0.05:
            parts = rng.choices([*parts, b"", b"\x91" * 5000, b"[" * 5000], k=rng.randint(1, 5))
        try:
            frame = parse([memoryview(part) for part in parts])
            image = frame.decode(rng.choice([None, (4, 4), (16, 16)]), frame.boxes)
            for box in frame.boxes or [image.full_box]:
                image.crop((16, 16), image.clip(box))
        except self._frame_error as error:
            msgpack.packb(str(error))  # The message is sent to subscribers.
            return False
        return True


def run_cases(ops, minutes, first_seed, seed_file):
    """Return whether all cases passed. The current seed is kept in `seed_file`, for the report of a crash."""
    warnings.simplefilter("ignore")
    targets, counts, failures, slowest = FuzzTargets(ops), Counter(), {}, (0, 0)
    seed, deadline = first_seed, time.monotonic() + 60 * minutes
    while seed == first_seed or time.monotonic() < deadline:
        os.pwrite(seed_file.fileno(), f"{seed:20}".encode(), 0)
        name, start_time = TARGET_SCHEDULE[seed % len(TARGET_SCHEDULE)], time.process_time()
        try:
            counts[name, getattr(targets, f"fuzz_{name}")(Random(seed))] += 1
        except Exception as error:
            failures.setdefault((name, type(error), traceback.extract_tb(error.__traceback__)[-1][:2]), (seed, error))
        slowest = max(slowest, (time.process_time() - start_time, seed))
        seed += 1
    for name in dict.fromkeys(TARGET_SCHEDULE):
        print(f"{name:12} {counts[name, True]:9,} accepted {counts[name, False]:9,} rejected")
    print(
        f"{seed - first_seed:,} cases, {len(failures)} distinct failures; slowest {slowest[0]:.1f} s, seed {slowest[1]}"
    )
    for (name, _, (file, line)), (seed, error) in failures.items():
        print(f"{name}, seed {seed}: {error!r} at {file}:{line}")
    return not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=5, help="0 runs one case")
    parser.add_argument("--seed", type=int, default=0, help="of the first case; it increases by one for each case")
    parser.add_argument("--build-directory", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--canary", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.canary:
        return read_out_of_bounds(load_extension(options.build_directory))
    if options.build_directory:
        with (options.build_directory / "seed").open("wb") as seed_file:
            sys.exit(not run_cases(load_extension(options.build_directory), options.minutes, options.seed, seed_file))
    with tempfile.TemporaryDirectory() as directory:
        build_sanitized_extension(Path(directory))
        command, env = [sys.executable, *sys.argv, "--build-directory", directory], create_sanitizer_environment()
        canary = subprocess.run([*command, "--canary"], env=env, capture_output=True, text=True)
        if "AddressSanitizer: heap-buffer-overflow" not in canary.stderr:
            sys.exit(f"the sanitizer missed an out-of-bounds read:\n{canary.stderr}")
        print("The sanitizer detected a deliberate out-of-bounds read.", flush=True)
        # The decoders print a warning for each corrupt file, so only the end of stderr is shown.
        result = subprocess.run(command, env=env, stderr=subprocess.PIPE, errors="replace")
        if result.returncode:
            sys.exit(f"{result.stderr[-6000:]}\nThe last seed was {Path(directory, 'seed').read_text().strip()}.")
    return None


if __name__ == "__main__":
    main()

"""Files as phones and editors save them give the same result in every entry point, and the limits hold."""

import json
import os
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import httpx2
import numpy as np
import pytest
from PIL import Image

from fewsight.config.limits import MAX_FILE_BYTES, MAX_ZIP_BYTES, MAX_ZIP_ENTRIES
from fewsight.core.typing import l2_normalize
from fewsight.datasets.archives import open_files
from fewsight.datasets.image_dataset import load_resized_images
from fewsight.gallery.loader import load_gallery
from fewsight.imaging.file_discovery import is_image_file, walk_files
from fewsight.imaging.io import read_image, write_image
from fewsight.server.subprocess import start_daemon

# Reads each image of a directory or zip as training does, with limits on additional memory and on CPU time.
READ_WITH_LIMITS_SCRIPT = """
import os, resource, sys
from fewsight import FewsightError
from fewsight.datasets.archives import open_files
from fewsight.imaging.decoding import decode_file

used_bytes = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 450 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for source in sys.argv[1:]:
    try:
        with open_files(source) as files:
            for read in files.values():
                print(decode_file(read(), (192, 192)).crop((1, 1)).ravel().tolist())
    except FewsightError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def reference_copies(data, tmp_path_factory):
    """A directory, and the path in it of an upright 8-bit sRGB BMP for each sample file."""
    directory, copies = tmp_path_factory.mktemp("reference"), {}
    for path in filter(is_image_file, walk_files(data / "formats")):
        copies[path] = directory / Path(path).relative_to(data / "formats").with_name(f"{Path(path).name}.bmp")
        write_image(copies[path], read_image(path, (768, 768)).to_bgr())
    return directory, copies


def test_gallery_and_dataset_any_format_matches_reference_copy(data, reference_copies, embedder):
    directory, copies = reference_copies
    original, reference = load_gallery(data / "formats", embedder), load_gallery(directory, embedder)
    assert [path for paths in original.paths.values() for path in paths] == list(copies)
    actual, expected = (
        l2_normalize(np.concatenate(list(gallery.embeddings.values()))) for gallery in (original, reference)
    )
    assert (actual * expected).sum(axis=1).min() > 0.97
    with open_files(data / "formats") as files:
        crops, _ = load_resized_images(files, list(filter(is_image_file, files)), embedder.input_size)
    np.testing.assert_allclose(l2_normalize(embedder.embed(crops)), actual, atol=1e-4)


@pytest.fixture(scope="module")
def scan_results(data, reference_copies, cli):
    lines = cli("scan", "--json", "--gallery", reference_copies[0], data / "formats").stdout.splitlines()
    return {line["path"]: line for line in map(json.loads, lines)}


def test_scan_any_format_matches_reference_copy(reference_copies, scan_results):
    expected = {path: copy.parent.name for path, copy in reference_copies[1].items()}
    actual = {path: [prediction["nearest"] for prediction in line["objects"]] for path, line in scan_results.items()}
    assert {path for path in expected if actual[path] != [expected[path]]} == set()


def test_upload_any_format_matches_scan_and_reference_copy(reference_copies, scan_results, embedder, tmp_path):
    directory, copies = reference_copies
    root = shutil.copytree(directory, tmp_path / "gallery", copy_function=os.link)
    uploads = [("blob", Path(path).read_bytes()) for path in copies]  # Neither the name nor the type gives the format.
    with (
        start_daemon("--gallery", root) as daemon,
        httpx2.Client(base_url=daemon.url, trust_env=False, timeout=120) as client,
    ):
        for path, upload in zip(copies, uploads, strict=True):
            (actual,) = client.post("/api/identify", files={"photo": upload}).raise_for_status().json()["objects"]
            (expected,) = scan_results[path]["objects"]
            assert (actual["nearest"], actual["box"]) == (expected["nearest"], expected["box"]), path
            assert actual["unknown_score"] == pytest.approx(expected["unknown_score"], abs=0.01), path
        client.post("/api/classes/thé vert/photos", files=[("photos", upload) for upload in uploads]).raise_for_status()
    loaded = load_gallery(root, embedder).embeddings
    enrolled = l2_normalize(loaded.pop("thé vert"))
    cosines = l2_normalize(np.concatenate(list(loaded.values()))) @ enrolled.T
    assert cosines.max(axis=1).min() > 0.85  # Enrollment saves JPEG, which degrades 32-pixel icons.
    assert cosines.max(axis=1).mean() > 0.97


def create_png_header(width, height):
    def pack_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + pack_chunk(header) + pack_chunk(b"IDAT" + zlib.compress(bytes(99)))


def write_zip(path, content, method=zipfile.ZIP_DEFLATED, *, copies=1, **overrides):
    """`overrides` replace attributes of the entry in the zip's central directory."""
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        with archive.open("a.png", "w") as entry:
            for part in content:
                entry.write(part)
        for name, value in overrides.items():
            setattr(archive.filelist[0], name, value)
        archive.filelist *= copies


def write_sparse(path, size):
    path.touch()
    os.truncate(path, size)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS needs Linux")
def test_decode_file_oversized_input_stays_within_memory_and_time(tmp_path):
    small_png = [create_png_header(1, 1)]
    image_cases = [
        (lambda path: Image.new("RGBA", (8160, 6144)).save(path, compress_level=1), "[255, 255, 255]"),
        (lambda path: Image.new("L", (8160, 6144), 77).save(path, "JPEG"), "[77, 77, 77]"),
        (lambda path: path.write_bytes(create_png_header(9000, 9000)), "over the limit of 80 megapixels"),
        (lambda path: path.write_bytes(create_png_header(2**30, 2**30)), "over the limit of 80 megapixels"),
        (lambda path: path.write_bytes(create_png_header(2**17, 1)), "65536 pixels a side"),
        (lambda path: write_sparse(path, MAX_FILE_BYTES + 1), "over the limit of 512 MiB"),
        (os.mkfifo, "not an ordinary file"),
        (lambda path: path.symlink_to("/dev/zero"), "not an ordinary file"),
        (lambda path: path.symlink_to(path), "cannot read the file"),
    ]
    zip_cases = [
        (lambda path: write_zip(path, small_png, file_size=MAX_FILE_BYTES + 1), "over the limit of 512 MiB"),
        (lambda path: write_zip(path, small_png, file_size=MAX_ZIP_BYTES // 200, copies=201), "limit of 64 GiB"),
        (lambda path: write_zip(path, small_png, copies=MAX_ZIP_ENTRIES + 1), "limit of 250,000 entries"),
        (lambda path: write_zip(path, [bytes(2**20)] * 500, file_size=99), "cannot unpack it"),
        (lambda path: write_zip(path, small_png, zipfile.ZIP_BZIP2), "not compressed with Deflate"),
        (lambda path: write_zip(path, small_png, flag_bits=1), "needs a password"),
        (lambda path: write_zip(path, []), "not an image"),
    ]
    sources = [tmp_path / str(index) for index in range(len(image_cases) + len(zip_cases))]
    for source, (write, _) in zip(sources, image_cases, strict=False):
        source.mkdir()
        write(source / "a.png")
    for source, (write, _) in zip(sources[len(image_cases) :], zip_cases, strict=True):
        write(source)
    # Each thread of OpenCV's pool would reserve address space of its own.
    env = os.environ | {"OPENCV_FOR_THREADS_NUM": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", READ_WITH_LIMITS_SCRIPT, *sources], text=True, timeout=240, env=env
    )
    for line, (_, expected) in zip(output.splitlines(), image_cases + zip_cases, strict=True):
        assert expected in line

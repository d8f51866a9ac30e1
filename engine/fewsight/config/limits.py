"""Limits on input, set well above real use. docs/limits.md lists them."""

MAX_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 2**16
MAX_JPEG_SCANS = 64  # Encoders write about 10. Each costs a pass over the image, however few bytes it has.
MAX_SLOW_FORMAT_BYTES = 4 * 2**20  # For ASCII PPM and run-length BMP, which Pillow decodes in Python.
MAX_PNG_CHUNKS = 2**17  # Twice as many as the largest file has in libpng's chunks of 8 KiB.
MAX_MESSAGE_BYTES = 128 * 2**20
MAX_MESSAGE_PARTS = 8  # Of a ZeroMQ message. Further parts are freed without being parsed.
MAX_HEADER_BYTES = 64 * 2**10
MAX_BOXES = 256
MAX_LINES = 32  # Counting lines of one camera.
MAX_NAME_BYTES = 256
MAX_CAMERAS = 1024
MAX_WAITING_BYTES = 256 * 2**20  # Of live frames, and again of those that may not be dropped.
MAX_UPLOAD_BYTES = 64 * 2**20
MAX_JSON_BYTES = 2**20
MAX_EVENT_STREAMS = 32
MAX_WAITING_TRIGGERS = 1024
MAX_DEADLINE_MS = 60_000
MAX_FILE_BYTES = 512 * 2**20  # On disk, or unpacked. The largest image fits as an uncompressed 16-bit TIFF.
MAX_ZIP_BYTES = 64 * 2**30  # Unpacked.
MAX_ZIP_ENTRIES = 250_000
MAX_PROFILE_BYTES = 4 * 2**20

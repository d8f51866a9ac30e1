// Reads the marker segments of a JPEG (ITU-T T.81, annex B) without decoding it. The content is untrusted.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace fewsight {

struct JpegHeader {
  int width = 0, height = 0, component_count = 0;
  bool has_multiple_scans = false;  // It is progressive, or its first scan lacks a component.
  std::string_view exif;            // A view of the content, starting at "Exif".
  std::string icc_profile;          // Empty if it is absent or lacks a chunk.
};

struct JpegScans {
  size_t scan_count = 0;
  std::optional<size_t> end_offset;  // Just past the end marker.
};

// Reads up to the first scan. Returns nothing if there is no such scan, or no frame header before it.
std::optional<JpegHeader> parse_jpeg_header(std::string_view content);

// Reads up to the end marker. Markers inside a segment, such as those of an EXIF thumbnail, do not count.
JpegScans count_jpeg_scans(std::string_view content);

}  // namespace fewsight

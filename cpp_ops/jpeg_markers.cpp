#include "jpeg_markers.hpp"

#include <algorithm>
#include <cstdint>
#include <map>

namespace fewsight {
namespace {

using namespace std::string_view_literals;

enum Marker : uint8_t {
  kTemporary = 0x01,  // 0x00 is not a marker, but an escaped 0xFF.
  kFirstFrameHeader = 0xC0,
  kHuffmanTable = 0xC4,
  kExtension = 0xC8,
  kArithmeticTable = 0xCC,
  kLastFrameHeader = 0xCF,
  kFirstRestart = 0xD0,
  kStartOfImage = 0xD8,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kApp1 = 0xE1,
  kApp2 = 0xE2,
  kPrefix = 0xFF,
};

constexpr auto kExifSignature = "Exif\0\0"sv, kIccSignature = "ICC_PROFILE\0"sv;
constexpr size_t kLengthBytes = 2, kFrameHeaderBytes = 6, kIccHeaderBytes = kIccSignature.size() + 2;

uint8_t read_uint8(std::string_view bytes, size_t offset) { return static_cast<uint8_t>(bytes[offset]); }
int read_uint16(std::string_view bytes, size_t offset) {
  return read_uint8(bytes, offset) << 8 | read_uint8(bytes, offset + 1);
}
bool starts_with(std::string_view bytes, std::string_view prefix) { return bytes.substr(0, prefix.size()) == prefix; }

bool is_frame_header(uint8_t marker) {
  return kFirstFrameHeader <= marker && marker <= kLastFrameHeader && marker != kHuffmanTable && marker != kExtension &&
         marker != kArithmeticTable;
}
bool is_progressive(uint8_t frame_marker) { return frame_marker % 4 == 2; }

struct Segment {
  uint8_t marker;
  std::string_view payload;
};

// Advances `offset` past the next segment or end marker. Like libjpeg, it skips whatever lies between segments.
std::optional<Segment> read_segment(std::string_view content, size_t& offset) {
  while ((offset = content.find(static_cast<char>(kPrefix), offset)) != content.npos && ++offset < content.size()) {
    const uint8_t marker = read_uint8(content, offset);
    if (marker == kPrefix) continue;  // A fill byte.
    ++offset;
    if (marker == kEndOfImage) return Segment{marker, {}};
    if (marker <= kTemporary || (kFirstRestart <= marker && marker <= kStartOfImage)) continue;  // No payload.
    if (content.size() - offset < kLengthBytes) break;
    const size_t length = std::max<size_t>(read_uint16(content, offset), kLengthBytes);
    if (content.size() - offset < length) break;
    const Segment segment = {marker, content.substr(offset + kLengthBytes, length - kLengthBytes)};
    offset += length;
    return segment;
  }
  return std::nullopt;
}

}  // namespace

std::optional<JpegHeader> parse_jpeg_header(std::string_view content) {
  JpegHeader header;
  bool has_frame_header = false;
  std::map<int, std::string_view> icc_chunks;  // By sequence number.
  size_t icc_chunk_count = 0, offset = 0;
  while (const auto segment = read_segment(content, offset)) {
    const auto [marker, payload] = *segment;
    if (is_frame_header(marker)) {
      if (has_frame_header || payload.size() < kFrameHeaderBytes) break;
      has_frame_header = true;
      header.height = read_uint16(payload, 1);
      header.width = read_uint16(payload, 3);
      header.component_count = read_uint8(payload, 5);
      header.has_multiple_scans = is_progressive(marker);
    } else if (marker == kApp1 && header.exif.empty() && starts_with(payload, kExifSignature)) {
      header.exif = payload;
    } else if (marker == kApp2 && payload.size() >= kIccHeaderBytes && starts_with(payload, kIccSignature)) {
      icc_chunks[read_uint8(payload, kIccHeaderBytes - 2)] = payload.substr(kIccHeaderBytes);
      icc_chunk_count = read_uint8(payload, kIccHeaderBytes - 1);
    } else if (marker == kStartOfScan || marker == kEndOfImage) {
      if (!has_frame_header || payload.empty()) break;
      header.has_multiple_scans |= read_uint8(payload, 0) < header.component_count;
      if (icc_chunks.size() == icc_chunk_count) {
        for (const auto& [number, chunk] : icc_chunks) header.icc_profile += chunk;
      }
      return header;
    }
  }
  return std::nullopt;
}

JpegScans count_jpeg_scans(std::string_view content) {
  JpegScans scans;
  size_t offset = 0;
  while (const auto segment = read_segment(content, offset)) {
    if (segment->marker == kEndOfImage) return {scans.scan_count, offset};
    scans.scan_count += segment->marker == kStartOfScan;
  }
  return scans;
}

}  // namespace fewsight

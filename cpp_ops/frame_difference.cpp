// Flat loops over 16-bit values, which the compiler vectorizes. Masks discard the positions that do not count.
#include "frame_difference.hpp"

#include <algorithm>
#include <array>

#include "simd.hpp"

namespace fewsight {
namespace {

constexpr int kChannels = 3, kRowBytes = kThumbnailSize * kChannels;
constexpr int kBlockSize = 4, kBlockBytes = kBlockSize * kChannels, kBlockArea = kBlockSize * kBlockSize;
constexpr int kBlockRows = kThumbnailSize / kBlockSize, kColumnSumCount = kBlockRows * kRowBytes;
constexpr int kGradientOffset = 2;
// Two rows are a whole number of vectors, which one row is not.
constexpr int kRowPairBytes = 2 * kRowBytes;

// Returns a mask that keeps the first `kept_count` of every `period` values.
template <int kSize>
constexpr std::array<int16_t, kSize> create_mask(int period, int kept_count) {
  std::array<int16_t, kSize> mask = {};
  for (int i = 0; i < kSize; ++i) mask[i] = i % period < kept_count ? -1 : 0;
  return mask;
}

constexpr auto kBlockStartMask = create_mask<kColumnSumCount>(kBlockBytes, 1);
constexpr auto kBlockChannelsMask = create_mask<kColumnSumCount>(kBlockBytes, kChannels);
constexpr auto kRightNeighborMask = create_mask<kRowPairBytes>(kRowBytes, kRowBytes - kGradientOffset * kChannels);

int16_t get_magnitude(int16_t value) { return std::max<int16_t>(value, -value); }

BlockDifference compare_blocks(const uint8_t* previous, const uint8_t* current) {
  int16_t column_sums[kColumnSumCount + kBlockBytes], block_sums[kColumnSumCount + kChannels];
  std::fill_n(column_sums + kColumnSumCount, kBlockBytes, 0);
  std::fill_n(block_sums + kColumnSumCount, kChannels, 0);
  for (int block_row = 0; block_row < kBlockRows; ++block_row) {
    const int start = block_row * kBlockSize * kRowBytes;
    for (int i = 0; i < kRowBytes; ++i) {
      int16_t sum = 0;
      for (int y = 0; y < kBlockSize; ++y) {
        sum += current[start + y * kRowBytes + i] - previous[start + y * kRowBytes + i];
      }
      column_sums[block_row * kRowBytes + i] = sum;
    }
  }
  int16_t max_block = 0, max_chroma = 0;
  int total = 0;
  for (int i = 0; i < kColumnSumCount; ++i) {
    int16_t sum = 0;
    for (int x = 0; x < kBlockSize; ++x) sum += column_sums[i + x * kChannels];
    block_sums[i] = sum;
    const int16_t magnitude = get_magnitude(sum) & kBlockChannelsMask[i];
    max_block = std::max(max_block, magnitude);
    total += magnitude;
  }
  for (int i = 0; i < kColumnSumCount; ++i) {
    const int16_t red = block_sums[i], green = block_sums[i + 1], blue = block_sums[i + 2], sum = red + green + blue;
    const int16_t highest = std::max(red, std::max(green, blue)), lowest = std::min(red, std::min(green, blue));
    const int16_t deviation = std::max<int16_t>(kChannels * highest - sum, sum - kChannels * lowest);
    max_chroma = std::max<int16_t>(max_chroma, deviation & kBlockStartMask[i]);
  }
  return {static_cast<double>(max_block) / kBlockArea, static_cast<double>(total) / kThumbnailBytes,
          static_cast<double>(max_chroma) / (kChannels * kBlockArea)};
}

GradientDifference compare_gradients(const uint8_t* previous, const uint8_t* current) {
  static_assert(kGradientOffset * kRowBytes == kRowPairBytes);
  int16_t difference[kThumbnailBytes + kRowPairBytes];
  for (int i = 0; i < kThumbnailBytes; ++i) difference[i] = current[i] - previous[i];
  // Repeating the last two rows makes their vertical gradients zero.
  std::copy_n(difference + kThumbnailBytes - kRowPairBytes, kRowPairBytes, difference + kThumbnailBytes);

  int16_t maxima[kRowPairBytes] = {}, sums[kRowPairBytes] = {};  // A sum is at most 28 * 2 * 510.
  for (int start = 0; start < kThumbnailBytes; start += kRowPairBytes) {
    const int16_t* rows = difference + start;
    for (int i = 0; i < kRowPairBytes; ++i) {
      const int16_t horizontal = get_magnitude(rows[i + kGradientOffset * kChannels] - rows[i]) & kRightNeighborMask[i];
      const int16_t vertical = get_magnitude(rows[i + kRowPairBytes] - rows[i]);
      maxima[i] = std::max(maxima[i], std::max(horizontal, vertical));
      sums[i] += horizontal + vertical;
    }
  }
  int16_t maximum = 0;
  int total = 0;
  for (int i = 0; i < kRowPairBytes; ++i) {
    maximum = std::max(maximum, maxima[i]);
    total += sums[i];
  }
  return {static_cast<double>(maximum), total / (2.0 * (kThumbnailSize - kGradientOffset) * kRowBytes)};
}

}  // namespace

BlockDifference compute_block_difference(const uint8_t* previous, const uint8_t* current) {
  return dispatch_simd([&](auto) { return compare_blocks(previous, current); });
}

GradientDifference compute_gradient_difference(const uint8_t* previous, const uint8_t* current) {
  return dispatch_simd([&](auto) { return compare_gradients(previous, current); });
}

}  // namespace fewsight

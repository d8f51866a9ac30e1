// Statistics of the signed difference between two thumbnails, in 8-bit intensity levels.
#pragma once

#include <cstdint>

namespace fewsight {

// A thumbnail is a crop downscaled to this width and height, in packed RGB. Downscaling averages out
// sensor and JPEG noise.
constexpr int kThumbnailSize = 56;
constexpr int kThumbnailBytes = kThumbnailSize * kThumbnailSize * 3;

// A block is the mean of 4x4 pixels in one channel.
struct BlockDifference {
  double max_block_diff;
  double mean_block_diff;
  double max_chroma_diff;  // Of one channel of a block, relative to the mean of its three channels.
};

// A gradient is taken between pixels two apart, on each axis.
struct GradientDifference {
  double max_gradient_diff;   // Responds to an edge or a small object, but not to a soft shadow.
  double mean_gradient_diff;  // Estimates the noise level.
};

// `previous` and `current` each point to kThumbnailBytes bytes.
BlockDifference compute_block_difference(const uint8_t* previous, const uint8_t* current);
GradientDifference compute_gradient_difference(const uint8_t* previous, const uint8_t* current);

}  // namespace fewsight

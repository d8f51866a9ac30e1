#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace fewsight {

// Rows of interleaved 8-bit samples.
struct Plane {
  const uint8_t* data;
  std::ptrdiff_t row_stride;
  int width, height;
  int pixel_stride;
  int subsampling_x = 1, subsampling_y = 1;  // Image pixels per pixel of this plane.
};

// The byte at `offset` in each pixel of a plane.
struct Channel {
  int plane_index, offset;
};

// The defaults are limited-range BT.601, which V4L2 and OpenCV assume for raw formats.
struct YuvMatrix {
  double red_weight = 0.299, blue_weight = 0.114;
  bool is_full_range = false;
};

// The first plane has the image's full resolution.
struct ImageView {
  std::array<Plane, 3> planes;
  int plane_count;
  std::array<Channel, 3> channels;  // R, G and B; or Y, U and V if `yuv_matrix` is set.
  std::optional<YuvMatrix> yuv_matrix;
  int quarter_turns = 0;  // The counterclockwise rotation that makes the planes upright, from 0 to 3.

  int get_upright_width() const { return quarter_turns % 2 ? planes[0].height : planes[0].width; }
  int get_upright_height() const { return quarter_turns % 2 ? planes[0].width : planes[0].height; }
};

// In pixels of the upright image, inside it, with x0 < x1 and y0 < y1.
struct Box {
  double x0, y0, x1, y1;
};

// Rows of packed RGB pixels.
struct RgbView {
  uint8_t* data;
  int width, height;
  std::ptrdiff_t row_stride;
};

// In output pixels. It leaves at least one pixel on each axis.
struct Padding {
  int left = 0, top = 0, right = 0, bottom = 0;
};

// Crops `box`, resizes it with an antialiasing triangle filter, and writes it upright as RGB inside the
// padding of `output`. The padding replicates the edge pixels.
void crop_and_resize(const ImageView& image, const Box& box, const RgbView& output, const Padding& padding = {});

}  // namespace fewsight

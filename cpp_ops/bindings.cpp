// Python bindings, documented in _ops.pyi. Every size is validated here, so that the kernels can trust it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <string_view>
#include <vector>

#include "crop_resize.hpp"
#include "frame_difference.hpp"
#include "jpeg_markers.hpp"
#include "simd.hpp"

namespace py = pybind11;

namespace fewsight {
namespace {

using StridedArray = py::array_t<uint8_t, 0>;
using ContiguousArray = py::array_t<uint8_t, py::array::c_style>;
using Corners = std::array<double, 4>;

constexpr py::ssize_t kMaxSize = 1 << 20;  // Keeps the offsets within a band of rows inside an int.
constexpr double kRoundingTolerance = 1e-6;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Interned once, because creating a name costs more than looking it up.
#define FEWSIGHT_ATTRIBUTE(object, name) \
  object.attr([] { static const py::handle interned = PyUnicode_InternFromString(name); return interned; }())

Plane parse_plane(py::handle object, int channel_count) {
  require(py::isinstance<StridedArray>(object), "pixels must be a uint8 array");
  const auto array = py::reinterpret_borrow<StridedArray>(object);
  require(array.ndim() == 3 && array.shape(2) == channel_count, "the shape of pixels does not match the format");
  require(array.size() > 0 && array.shape(0) <= kMaxSize && array.shape(1) <= kMaxSize,
          "the image is empty or too large");
  require((array.shape(1) == 1 || array.strides(1) == channel_count) && (channel_count == 1 || array.strides(2) == 1),
          "each row of pixels must be contiguous");
  return {array.data(), array.strides(0), static_cast<int>(array.shape(1)), static_cast<int>(array.shape(0)),
          channel_count};
}

ImageView create_packed_view(const Plane& plane, int red_offset, int green_offset, int blue_offset) {
  return {{plane}, 1, {{{0, red_offset}, {0, green_offset}, {0, blue_offset}}}, std::nullopt};
}

ImageView parse_nv12(py::handle pixels) {
  Plane luma = parse_plane(pixels, 1);
  require(luma.width % 2 == 0 && luma.height % 3 == 0, "nv12 needs an even width and height");
  luma.height = luma.height / 3 * 2;
  const uint8_t* chroma_data = luma.data + luma.height * luma.row_stride;
  const Plane chroma = {chroma_data, luma.row_stride, luma.width / 2, luma.height / 2, 2, 2, 2};
  return {{luma, chroma}, 2, {{{0, 0}, {1, 0}, {1, 1}}}, YuvMatrix{}};
}

ImageView parse_yuyv(py::handle pixels) {
  const Plane luma = parse_plane(pixels, 2);
  require(luma.width % 2 == 0, "yuyv needs an even width");
  const Plane chroma = {luma.data, luma.row_stride, luma.width / 2, luma.height, 4, 2, 1};
  return {{luma, chroma}, 2, {{{0, 0}, {1, 1}, {1, 3}}}, YuvMatrix{}};
}

int infer_subsampling(int luma_size, int chroma_size) {
  require(chroma_size == luma_size || chroma_size == (luma_size + 1) / 2,
          "the yuv format needs chroma planes of the full or half size");
  return chroma_size == luma_size ? 1 : 2;
}

ImageView parse_planar_yuv(py::handle pixels, py::handle chroma) {
  require(py::isinstance<py::tuple>(chroma), "the yuv format needs chroma planes");
  const auto [arrays, red_weight, blue_weight, is_full_range] =
      chroma.cast<std::tuple<py::tuple, double, double, bool>>();
  require(arrays.size() == 1 || arrays.size() == 2, "the yuv format needs one or two chroma planes");
  require(0 < red_weight && 0 < blue_weight && red_weight + blue_weight <= 0.5, "the luma weights are out of range");
  const bool is_interleaved = arrays.size() == 1;
  const Plane luma = parse_plane(pixels, 1);
  ImageView view = {{luma}, 1, {{{0, 0}, {1, 0}, is_interleaved ? Channel{1, 1} : Channel{2, 0}}},
                    YuvMatrix{red_weight, blue_weight, is_full_range}};
  for (const py::handle array : arrays) {
    Plane& plane = view.planes[view.plane_count++] = parse_plane(array, is_interleaved ? 2 : 1);
    plane.subsampling_x = infer_subsampling(luma.width, plane.width);
    plane.subsampling_y = infer_subsampling(luma.height, plane.height);
  }
  return view;
}

ImageView parse_view(std::string_view format, py::handle pixels, py::handle chroma) {
  if (format == "bgr") return create_packed_view(parse_plane(pixels, 3), 2, 1, 0);
  if (format == "rgb") return create_packed_view(parse_plane(pixels, 3), 0, 1, 2);
  if (format == "bgrx") return create_packed_view(parse_plane(pixels, 4), 2, 1, 0);
  if (format == "gray") return create_packed_view(parse_plane(pixels, 1), 0, 0, 0);
  if (format == "yuv") return parse_planar_yuv(pixels, chroma);
  if (format == "nv12") return parse_nv12(pixels);
  if (format == "yuyv") return parse_yuyv(pixels);
  throw py::value_error("format must be bgr, rgb, bgrx, gray, yuv, nv12 or yuyv");
}

RgbView parse_output(ContiguousArray& array) {
  require(array.ndim() == 3 && array.shape(2) == 3 && array.size() > 0 && array.shape(0) <= kMaxSize &&
              array.shape(1) <= kMaxSize,
          "out must have the shape (height, width, 3)");
  return {array.mutable_data(), static_cast<int>(array.shape(1)), static_cast<int>(array.shape(0)), 3 * array.shape(1)};
}

// A validated crop of a DecodedImage, which can run without the GIL.
class CropTask {
 public:
  CropTask(py::handle image, const Corners& corners, ContiguousArray& output, bool allow_padding)
      : pixels_(FEWSIGHT_ATTRIBUTE(image, "pixels")),
        chroma_(FEWSIGHT_ATTRIBUTE(image, "chroma")),
        view_(parse_view(FEWSIGHT_ATTRIBUTE(image, "format").cast<std::string>(), pixels_, chroma_)),
        output_(parse_output(output)) {
    view_.quarter_turns = FEWSIGHT_ATTRIBUTE(image, "quarter_turns").cast<int>();
    const int reduction = FEWSIGHT_ATTRIBUTE(image, "reduction").cast<int>();
    const double width = FEWSIGHT_ATTRIBUTE(image, "width").cast<double>();
    const double height = FEWSIGHT_ATTRIBUTE(image, "height").cast<double>();
    require(0 <= view_.quarter_turns && view_.quarter_turns < 4, "quarter_turns must be from 0 to 3");
    require(reduction > 0 && width / reduction <= view_.get_upright_width() &&
                height / reduction <= view_.get_upright_height(),
            "the size of the image exceeds that of its pixels in this format");

    const auto [x0, y0, x1, y1] = corners;
    const Box inside = {std::max(x0, 0.0), std::max(y0, 0.0), std::min(x1, width), std::min(y1, height)};
    require(std::isfinite(x1 - x0) && std::isfinite(y1 - y0) && inside.x0 < inside.x1 && inside.y0 < inside.y1,
            "the box must be finite, and have an area inside the image");
    require(allow_padding || corners == Corners{inside.x0, inside.y0, inside.x1, inside.y1},
            "the box must lie inside the image");
    const auto scale_margin = [](double margin, double box_size, int output_size, int limit) {
      return std::min(static_cast<int>(margin / box_size * output_size + kRoundingTolerance), limit);
    };
    padding_.left = scale_margin(inside.x0 - x0, x1 - x0, output_.width, output_.width - 1);
    padding_.right = scale_margin(x1 - inside.x1, x1 - x0, output_.width, output_.width - 1 - padding_.left);
    padding_.top = scale_margin(inside.y0 - y0, y1 - y0, output_.height, output_.height - 1);
    padding_.bottom = scale_margin(y1 - inside.y1, y1 - y0, output_.height, output_.height - 1 - padding_.top);
    box_ = {inside.x0 / reduction, inside.y0 / reduction, inside.x1 / reduction, inside.y1 / reduction};
  }

  void run() const { crop_and_resize(view_, box_, output_, padding_); }
  const RgbView& get_output() const { return output_; }

 private:
  py::object pixels_, chroma_;  // Keep the memory alive, even if another thread modifies the image.
  ImageView view_;
  RgbView output_;
  Box box_;
  Padding padding_;
};

ContiguousArray allocate_rgb(py::ssize_t width, py::ssize_t height) {
  return ContiguousArray({height, width, py::ssize_t{3}});
}

void resize_to_thumbnail(const Plane& crop, uint8_t* thumbnail) {
  const Box full_box = {0, 0, static_cast<double>(crop.width), static_cast<double>(crop.height)};
  const RgbView output = {thumbnail, kThumbnailSize, kThumbnailSize, 3 * kThumbnailSize};
  crop_and_resize(create_packed_view(crop, 0, 1, 2), full_box, output);
}

void crop_image(py::handle image, const Corners& box, ContiguousArray out, bool allow_padding) {
  const CropTask task(image, box, out, allow_padding);
  py::gil_scoped_release released;
  task.run();
}

ContiguousArray compute_thumbnail(py::object crop) {
  const Plane plane = parse_plane(crop, 3);
  ContiguousArray thumbnail = allocate_rgb(kThumbnailSize, kThumbnailSize);
  uint8_t* target = thumbnail.mutable_data();
  {
    py::gil_scoped_release released;
    resize_to_thumbnail(plane, target);
  }
  return thumbnail;
}

py::tuple crop_with_thumbnails(const std::vector<py::object>& images, const std::vector<Corners>& boxes,
                               const std::array<int, 2>& size) {
  require(images.size() == boxes.size(), "images and boxes must have the same length");
  require(0 < size[0] && size[0] <= kMaxSize && 0 < size[1] && size[1] <= kMaxSize, "size is empty or too large");
  py::list crops, thumbnails;
  std::vector<std::pair<CropTask, uint8_t*>> tasks;
  tasks.reserve(images.size());
  for (size_t i = 0; i < images.size(); ++i) {
    ContiguousArray crop = allocate_rgb(size[0], size[1]), thumbnail = allocate_rgb(kThumbnailSize, kThumbnailSize);
    tasks.emplace_back(CropTask(images[i], boxes[i], crop, true), thumbnail.mutable_data());
    crops.append(crop);
    thumbnails.append(thumbnail);
  }
  if (!tasks.empty()) {
    py::gil_scoped_release released;
    for (const auto& [task, thumbnail] : tasks) {
      task.run();
      const RgbView& crop = task.get_output();
      resize_to_thumbnail({crop.data, crop.row_stride, crop.width, crop.height, 3}, thumbnail);
    }
  }
  return py::make_tuple(crops, thumbnails);
}

const uint8_t* parse_thumbnail(py::handle object) {
  require(py::isinstance<ContiguousArray>(object), "a thumbnail must be a contiguous uint8 array");
  const auto array = py::reinterpret_borrow<ContiguousArray>(object);
  require(array.size() == kThumbnailBytes, "a thumbnail must have the shape (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)");
  return array.data();
}

// The comparisons keep the GIL: they take less time than a handover to another thread.
py::tuple compare_blocks(py::handle previous, py::handle current) {
  const BlockDifference result = compute_block_difference(parse_thumbnail(previous), parse_thumbnail(current));
  return py::make_tuple(result.max_block_diff, result.mean_block_diff, result.max_chroma_diff);
}

py::tuple compare_gradients(py::handle previous, py::handle current) {
  const GradientDifference result = compute_gradient_difference(parse_thumbnail(previous), parse_thumbnail(current));
  return py::make_tuple(result.max_gradient_diff, result.mean_gradient_diff);
}

// NumPy's stack releases the GIL once for each image.
void stack_images(const std::vector<ContiguousArray>& images, ContiguousArray output) {
  require(output.ndim() > 0 && images.size() <= static_cast<size_t>(output.shape(0)), "output has too few rows");
  std::vector<const uint8_t*> sources;
  for (const ContiguousArray& image : images) {
    require(std::equal(image.shape(), image.shape() + image.ndim(), output.shape() + 1, output.shape() + output.ndim()),
            "each image must have the shape of a row of output");
    sources.push_back(image.data());
  }
  const py::ssize_t image_bytes = images.empty() ? 0 : images[0].size();
  uint8_t* destination = output.mutable_data();
  py::gil_scoped_release released;
  for (const uint8_t* source : sources) destination = std::copy_n(source, image_bytes, destination);
}

// NumPy's dot product releases the GIL, which under contention costs far more than the product of two embeddings.
double compute_dot_product(py::handle first_object, py::handle second_object) {
  using FloatArray = py::array_t<float, py::array::c_style>;
  require(py::isinstance<FloatArray>(first_object) && py::isinstance<FloatArray>(second_object),
          "both vectors must be contiguous float32 arrays");
  const auto first = py::reinterpret_borrow<FloatArray>(first_object);
  const auto second = py::reinterpret_borrow<FloatArray>(second_object);
  require(first.size() == second.size(), "the vectors must have the same length");
  constexpr py::ssize_t kLaneCount = 16;  // Independent sums, which the compiler can vectorize.
  const py::ssize_t length = first.size(), vectorized_length = length - length % kLaneCount;
  const float *a = first.data(), *b = second.data();
  float sums[kLaneCount] = {};
  for (py::ssize_t start = 0; start < vectorized_length; start += kLaneCount) {
    for (int lane = 0; lane < kLaneCount; ++lane) sums[lane] += a[start + lane] * b[start + lane];
  }
  const double remainder = std::inner_product(a + vectorized_length, a + length, b + vectorized_length, 0.0);
  return std::accumulate(sums, sums + kLaneCount, remainder);
}

// A contiguous bytes-like object.
class ByteBuffer {
 public:
  explicit ByteBuffer(py::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_SIMPLE) != 0) throw py::error_already_set();
  }
  ByteBuffer(const ByteBuffer&) = delete;
  ~ByteBuffer() { PyBuffer_Release(&buffer_); }
  std::string_view get_view() const {
    return {static_cast<const char*>(buffer_.buf), static_cast<size_t>(buffer_.len)};
  }

 private:
  Py_buffer buffer_;
};

py::object read_jpeg_header(py::handle content) {
  const ByteBuffer buffer(content);
  const auto header = parse_jpeg_header(buffer.get_view());
  if (!header) return py::none();
  return py::make_tuple(header->width, header->height, header->component_count, header->has_multiple_scans,
                        py::bytes(header->exif), py::bytes(header->icc_profile));
}

std::pair<size_t, std::optional<size_t>> read_jpeg_scans(py::handle content) {
  const ByteBuffer buffer(content);
  py::gil_scoped_release released;
  const JpegScans scans = count_jpeg_scans(buffer.get_view());
  return {scans.scan_count, scans.end_offset};
}

}  // namespace
}  // namespace fewsight

PYBIND11_MODULE(_ops, module) {
  using namespace fewsight;
  using namespace py::literals;
  module.attr("THUMBNAIL_SIZE") = kThumbnailSize;
  module.def("crop_and_resize", &crop_image, "image"_a, "box"_a, "out"_a.noconvert(), "allow_padding"_a = false);
  module.def("crop_with_thumbnails", &crop_with_thumbnails, "images"_a, "boxes"_a, "size"_a);
  module.def("compute_thumbnail", &compute_thumbnail, "crop"_a);
  module.def("compute_block_difference", &compare_blocks, "previous"_a, "current"_a);
  module.def("compute_gradient_difference", &compare_gradients, "previous"_a, "current"_a);
  module.def("stack_images", &stack_images, "images"_a, "output"_a.noconvert());
  module.def("compute_dot_product", &compute_dot_product, "first"_a, "second"_a);
  module.def("parse_jpeg_header", &read_jpeg_header, "content"_a);
  module.def("count_jpeg_scans", &read_jpeg_scans, "content"_a);
  module.def("set_avx2_allowed", [](bool is_allowed) { is_avx2_allowed = is_allowed; }, "is_allowed"_a);
}

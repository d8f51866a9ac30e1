// A separable filter in 8.8 fixed point, applied to one band of output rows at a time. The vertical pass reads
// plain runs of bytes in every format. The band is then transposed, so that a vector holds one sample of each
// of its rows: the horizontal pass and the color conversion need no shuffles, whatever the pixel layout.
#include "crop_resize.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "simd.hpp"

namespace fewsight {
namespace {

constexpr int kRgbChannels = 3;
constexpr int kUnitWeight = 0xFFFF;
constexpr int kSampleFractionBits = 8;
// A 16-bit product is truncated by up to 1/256 of a level, so longer filters accumulate in 32 bits.
constexpr int kMaxNarrowTapCount = 32;
// Tap counts that are not known at compile time.
constexpr int kNarrowTaps = 0, kWideTaps = -1;

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

// Uninitialized storage that is aligned to a cache line.
template <typename Element>
class Buffer {
 public:
  explicit Buffer(size_t size) : lines_(new Line[(size * sizeof(Element) + sizeof(Line) - 1) / sizeof(Line)]) {}
  Element* data() const { return reinterpret_cast<Element*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    Element elements[64 / sizeof(Element)];
  };
  std::unique_ptr<Line[]> lines_;
};

// For each output position on one axis, `tap_count` weights that start at source position `starts[i]`.
// Zero weights pad every position to the same count, so that the inner loops unroll.
struct ResampleFilter {
  int tap_count;
  std::vector<int> starts;
  std::vector<LanePair> weights;

  ResampleFilter(double begin, double end, int source_size, int output_size) : starts(output_size) {
    const double step = (end - begin) / output_size, radius = std::max(step, 1.0);
    tap_count = std::min(static_cast<int>(std::ceil(2 * radius)), source_size);
    weights.resize(static_cast<size_t>(output_size) * tap_count);
    std::vector<double> cumulative(tap_count);
    for (int i = 0; i < output_size; ++i) {
      const double center = begin + (i + 0.5) * step;
      starts[i] = std::clamp(static_cast<int>(center - radius + 0.5), 0, source_size - tap_count);
      double total = 0;
      for (int tap = 0; tap < tap_count; ++tap) {
        cumulative[tap] = total += std::max(0.0, radius - std::abs(starts[i] + tap + 0.5 - center));
      }
      // Rounding the cumulative sum makes the weights add up to exactly kUnitWeight.
      const double scale = kUnitWeight / total;
      for (int tap = 0, previous = 0; tap < tap_count; ++tap) {
        const int rounded = static_cast<int>(cumulative[tap] * scale + 0.5);
        weights[static_cast<size_t>(i) * tap_count + tap] = LanePair(rounded - previous);
        previous = rounded;
      }
    }
  }

  const LanePair* get_weights(int i) const { return &weights[static_cast<size_t>(i) * tap_count]; }

  // Calls `function` with the tap count as a compile-time constant, or with kNarrowTaps or kWideTaps.
  template <typename Function>
  void specialize(const Function& function) const {
    if (tap_count == 2) return function(std::integral_constant<int, 2>{});
    if (tap_count == 3) return function(std::integral_constant<int, 3>{});
    if (tap_count == 4) return function(std::integral_constant<int, 4>{});
    if (tap_count <= kMaxNarrowTapCount) return function(std::integral_constant<int, kNarrowTaps>{});
    function(std::integral_constant<int, kWideTaps>{});
  }
};

template <typename Simd, bool kIsWide>
struct WeightedSum {
  using Vector = typename Simd::Vector;
  Vector sum;

  // The initial value cancels the mean truncation error.
  explicit WeightedSum(int tap_count) : sum(Simd::broadcast(LanePair(tap_count / 2))) {}
  void add(const Vector& samples, LanePair weight) { sum += Simd::multiply_high(samples, Simd::broadcast(weight)); }
  Vector get() const { return sum; }
};

template <typename Simd>
struct WeightedSum<Simd, true> {
  using Vector = typename Simd::Vector;
  Vector high = {}, low = {};  // The halves of a 32-bit sum.

  explicit WeightedSum(int /*tap_count*/) {}
  void add(const Vector& samples, LanePair weight) {
    const Vector product_low = samples * Simd::broadcast(weight);
    low += product_low;
    const auto carry_mask = low < product_low;  // -1 where the low half has overflowed.
    high += Simd::multiply_high(samples, Simd::broadcast(weight)) - Vector(carry_mask);
  }
  Vector get() const { return high; }
};

template <typename Simd>
class PlaneResampler {
  using Vector = typename Simd::Vector;
  static constexpr int kLanes = Simd::kLanes, kBlockBytes = sizeof(Vector);

 public:
  PlaneResampler(const Plane& plane, const Box& box, int output_width, int output_height)
      : vertical_(box.y0 / plane.subsampling_y, box.y1 / plane.subsampling_y, plane.height, output_height),
        horizontal_(box.x0 / plane.subsampling_x, box.x1 / plane.subsampling_x, plane.width, output_width),
        data_(plane.data + horizontal_.starts.front() * plane.pixel_stride),
        row_stride_(plane.row_stride),
        pixel_stride_(plane.pixel_stride),
        span_((horizontal_.starts.back() + horizontal_.tap_count - horizontal_.starts.front()) * pixel_stride_),
        padded_span_(round_up(span_, kBlockBytes)),
        rows_(static_cast<size_t>(padded_span_) * kLanes),
        columns_(static_cast<size_t>(padded_span_) * kLanes) {}

  // Runs the vertical pass for `row_count` output rows, at most kLanes, that start at `top`.
  void load_band(int top, int row_count) {
    for (int row = 0; row < row_count; ++row) {
      uint16_t* target = rows_.data() + row * padded_span_;
      vertical_.specialize([&](auto taps) {
        if (span_ < kBlockBytes) return filter_row<taps(), true>(top + row, target);
        filter_row<taps(), false>(top + row, target);
      });
    }
    std::fill(rows_.data() + row_count * padded_span_, rows_.data() + kLanes * padded_span_, 0);
    transpose_band();
  }

  // Runs the horizontal pass on channels of this plane. `target` has three vectors for each output pixel.
  template <int kChannelCount>
  void filter_channels(const Channel* channels, uint16_t* target) const {
    horizontal_.specialize([&](auto taps) { filter_columns<taps(), kChannelCount>(channels, target); });
  }

 private:
  // The last block overlaps its predecessor, so that no load leaves the span.
  static int get_block_start(int padded_start, int span) {
    return std::max(0, std::min(padded_start, span - kBlockBytes));
  }

  // Writes, for each block, a vector of its even bytes and then a vector of its odd bytes.
  template <int kTaps, bool kIsShort>
  void filter_row(int y, uint16_t* __restrict target) const {
    const int tap_count = kTaps > 0 ? kTaps : vertical_.tap_count, span = span_, padded_span = padded_span_;
    const std::ptrdiff_t row_stride = row_stride_;
    const LanePair* weights = vertical_.get_weights(y);
    const uint8_t* first_row = data_ + vertical_.starts[y] * row_stride;
    for (int start = 0; start < padded_span; start += kBlockBytes) {
      const uint8_t* source = first_row + get_block_start(start, span);
      WeightedSum<Simd, kTaps == kWideTaps> even(tap_count), odd(tap_count);
      for (int tap = 0; tap < tap_count; ++tap) {
        Vector byte_pairs = {};
        std::memcpy(&byte_pairs, source + tap * row_stride, kIsShort ? span : kBlockBytes);
        even.add(byte_pairs << kSampleFractionBits, weights[tap]);
        odd.add(byte_pairs & 0xFF00, weights[tap]);
      }
      store(target + start, even.get());
      store(target + start + kLanes, odd.get());
    }
  }

  // Fills `columns_` with one vector for each byte of the span.
  void transpose_band() {
    const int span = span_, padded_span = padded_span_;
    const uint16_t* rows = rows_.data();
    uint16_t* columns = columns_.data();
    for (int start = 0; start < padded_span; start += kBlockBytes) {
      for (int index = 0; index < kBlockBytes; index += kSegmentLanes) {
        Vector tile[kSegmentLanes];
        for (int row = 0; row < kSegmentLanes; ++row) {
          tile[row] = Simd::load_segments(rows + row * padded_span + start + index, kSegmentLanes * padded_span);
        }
        transpose_segments<Simd>(tile);
        const int first_byte = get_block_start(start, span) + 2 * (index % kLanes) + index / kLanes;
#pragma GCC unroll 8
        for (int i = 0; i < kSegmentLanes; ++i) store(columns + (first_byte + 2 * i) * kLanes, tile[i]);
      }
    }
  }

  template <int kTaps, int kChannelCount>
  void filter_columns(const Channel* channels, uint16_t* __restrict target) const {
    const int tap_count = kTaps > 0 ? kTaps : horizontal_.tap_count, origin = horizontal_.starts.front();
    const std::ptrdiff_t stride = pixel_stride_ * kLanes;
    const LanePair* weights = horizontal_.weights.data();
    const uint16_t* columns[kChannelCount];
    for (int i = 0; i < kChannelCount; ++i) columns[i] = columns_.data() + channels[i].offset * kLanes;
    for (const int start : horizontal_.starts) {
      const WeightedSum<Simd, kTaps == kWideTaps> zero(tap_count);
      std::array sums = {zero, zero, zero};
      for (int tap = 0; tap < tap_count; ++tap) {
        const std::ptrdiff_t offset = (start - origin + tap) * stride;
        for (int i = 0; i < kChannelCount; ++i) sums[i].add(load<Vector>(columns[i] + offset), weights[tap]);
      }
      for (int i = 0; i < kChannelCount; ++i) store(target + i * kLanes, sums[i].get());
      weights += tap_count;
      target += kRgbChannels * kLanes;
    }
  }

  const ResampleFilter vertical_, horizontal_;
  const uint8_t* data_;
  const std::ptrdiff_t row_stride_;
  const int pixel_stride_, span_, padded_span_;  // The span is the bytes of a source row that the box needs.
  Buffer<uint16_t> rows_, columns_;
};

// Converts in signed 11.5 fixed point, which has room for out-of-gamut colors before they are clamped.
template <typename Simd>
void convert_yuv_to_rgb(const YuvMatrix& matrix, int width, uint16_t* samples) {
  using Vector = typename Simd::Vector;
  using SignedVector = typename Simd::SignedVector;
  constexpr int kFractionBits = 5, kOne = 1 << kFractionBits, kLanes = Simd::kLanes;
  const double black_level = matrix.is_full_range ? 0 : 16, neutral_chroma = 128;
  const double luma_gain = matrix.is_full_range ? 1 : 255.0 / 219, chroma_gain = matrix.is_full_range ? 1 : 255.0 / 224;
  const double green_weight = 1 - matrix.red_weight - matrix.blue_weight;
  const double red_v = 2 * (1 - matrix.red_weight) * chroma_gain, blue_u = 2 * (1 - matrix.blue_weight) * chroma_gain;
  const double green_v = red_v * matrix.red_weight / green_weight, green_u = blue_u * matrix.blue_weight / green_weight;

  const auto broadcast = [](double value) { return Simd::broadcast(LanePair(std::lround(value))); };
  const auto to_factor = [&](double gain) { return broadcast(gain * (kOne << (16 - kSampleFractionBits))); };
  const auto to_bias = [&](double gain) { return broadcast((luma_gain * black_level + gain * neutral_chroma) * kOne); };
  const Vector luma_factor = to_factor(luma_gain), red_v_factor = to_factor(red_v), blue_u_factor = to_factor(blue_u);
  const Vector green_u_factor = to_factor(green_u), green_v_factor = to_factor(green_v);
  const Vector red_bias = to_bias(red_v), green_bias = to_bias(-green_u - green_v), blue_bias = to_bias(blue_u);
  const auto store_clamped = [](uint16_t* target, const Vector& value) {
    const SignedVector zero = {}, white = zero + 255 * kOne;
    SignedVector clamped = SignedVector(value);
    clamped = clamped < zero ? zero : clamped;
    clamped = clamped > white ? white : clamped;
    store(target, Vector(clamped) << (kSampleFractionBits - kFractionBits));
  };
  for (int x = 0; x < width; ++x, samples += kRgbChannels * kLanes) {
    const Vector luma = Simd::multiply_high(load<Vector>(samples), luma_factor);
    const Vector u = load<Vector>(samples + kLanes), v = load<Vector>(samples + 2 * kLanes);
    store_clamped(samples, luma + Simd::multiply_high(v, red_v_factor) - red_bias);
    store_clamped(samples + kLanes,
                  luma - Simd::multiply_high(u, green_u_factor) - Simd::multiply_high(v, green_v_factor) - green_bias);
    store_clamped(samples + 2 * kLanes, luma + Simd::multiply_high(u, blue_u_factor) - blue_bias);
  }
}

// Rounds the samples to bytes, and transposes them into kLanes rows of `row_bytes`, a multiple of 16.
template <typename Simd>
void pack_band(const uint16_t* samples, int row_bytes, uint8_t* band) {
  using Vector = typename Simd::Vector;
  constexpr uint16_t kHalf = 1 << (kSampleFractionBits - 1);
  for (int start = 0; start < row_bytes; start += 2 * kSegmentLanes) {
    Vector tile[kSegmentLanes];
    for (int i = 0; i < kSegmentLanes; ++i) {
      const uint16_t* pair = samples + (start + 2 * i) * Simd::kLanes;
      const Vector even = load<Vector>(pair) + kHalf, odd = load<Vector>(pair + Simd::kLanes) + kHalf;
      tile[i] = (even >> kSampleFractionBits) | (odd & 0xFF00);
    }
    transpose_segments<Simd>(tile);
    for (int row = 0; row < kSegmentLanes; ++row) {
      Simd::store_segments(band + row * row_bytes + start, kSegmentLanes * row_bytes, tile[row]);
    }
  }
}

// `box` and `output` are in the orientation of the planes.
template <typename Simd>
void resample_with(const ImageView& image, const Box& box, const RgbView& output) {
  constexpr int kLanes = Simd::kLanes;
  std::array<std::optional<PlaneResampler<Simd>>, 3> resamplers;
  for (int i = 0; i < image.plane_count; ++i) resamplers[i].emplace(image.planes[i], box, output.width, output.height);
  const int row_bytes = output.width * kRgbChannels, padded_row_bytes = round_up(row_bytes, 2 * kSegmentLanes);
  const Buffer<uint16_t> samples(static_cast<size_t>(padded_row_bytes) * kLanes);
  const Buffer<uint8_t> band(static_cast<size_t>(padded_row_bytes) * kLanes);
  std::fill(samples.data() + row_bytes * kLanes, samples.data() + padded_row_bytes * kLanes, 0);

  for (int top = 0; top < output.height; top += kLanes) {
    const int row_count = std::min(kLanes, output.height - top);
    for (int i = 0; i < image.plane_count; ++i) resamplers[i]->load_band(top, row_count);
    if (image.plane_count == 1) {
      resamplers[0]->template filter_channels<kRgbChannels>(image.channels.data(), samples.data());
    } else {
      for (int i = 0; i < kRgbChannels; ++i) {
        const Channel& channel = image.channels[i];
        resamplers[channel.plane_index]->template filter_channels<1>(&channel, samples.data() + i * kLanes);
      }
    }
    if (image.yuv_matrix) convert_yuv_to_rgb<Simd>(*image.yuv_matrix, output.width, samples.data());
    pack_band<Simd>(samples.data(), padded_row_bytes, band.data());
    for (int row = 0; row < row_count; ++row) {
      std::memcpy(output.data + (top + row) * output.row_stride, band.data() + row * padded_row_bytes, row_bytes);
    }
  }
}

__attribute__((noinline)) void resample(const ImageView& image, const Box& box, const RgbView& output) {
  dispatch_simd([&](auto simd) { resample_with<decltype(simd)>(image, box, output); });
}

uint8_t* get_pixel(const RgbView& view, int x, int y) { return view.data + y * view.row_stride + x * kRgbChannels; }

// Resamples in the orientation of the planes, and rotates only the result.
void resample_rotated(const ImageView& image, Box box, const RgbView& output) {
  double width = image.get_upright_width(), height = image.get_upright_height();
  for (int turn = 0; turn < image.quarter_turns; ++turn) {
    box = {height - box.y1, box.x0, height - box.y0, box.x1};
    std::swap(width, height);
  }
  const bool is_transposed = image.quarter_turns % 2;
  const int columns = is_transposed ? output.height : output.width, rows = is_transposed ? output.width : output.height;
  const Buffer<uint8_t> buffer(static_cast<size_t>(columns) * rows * kRgbChannels);
  const RgbView unrotated = {buffer.data(), columns, rows, columns * kRgbChannels};
  resample(image, box, unrotated);

  const std::ptrdiff_t right = kRgbChannels, down = unrotated.row_stride;
  const struct {
    const uint8_t* origin;
    std::ptrdiff_t x_stride, y_stride;
  } mappings[] = {{get_pixel(unrotated, columns - 1, 0), down, -right},
                  {get_pixel(unrotated, columns - 1, rows - 1), -right, -down},
                  {get_pixel(unrotated, 0, rows - 1), -down, right}};
  const auto [origin, x_stride, y_stride] = mappings[image.quarter_turns - 1];
  const RgbView target = output;  // A local copy, which byte stores cannot alias.
  for (int y = 0; y < target.height; ++y) {
    for (int x = 0; x < target.width; ++x) {
      std::memcpy(get_pixel(target, x, y), origin + x * x_stride + y * y_stride, kRgbChannels);
    }
  }
}

void replicate_edges(const RgbView output, const Padding padding) {
  const int last_x = output.width - padding.right - 1, last_y = output.height - padding.bottom - 1;
  const auto fill_pixels = [&](int y, int source_x, int begin, int end) {
    const uint8_t* source = get_pixel(output, source_x, y);
    for (int x = begin; x < end; ++x) std::memcpy(get_pixel(output, x, y), source, kRgbChannels);
  };
  const auto fill_rows = [&](int source_y, int begin, int end) {
    for (int y = begin; y < end; ++y) {
      std::memcpy(get_pixel(output, 0, y), get_pixel(output, 0, source_y), output.width * kRgbChannels);
    }
  };
  for (int y = padding.top; y <= last_y; ++y) {
    fill_pixels(y, padding.left, 0, padding.left);
    fill_pixels(y, last_x, last_x + 1, output.width);
  }
  fill_rows(padding.top, 0, padding.top);
  fill_rows(last_y, last_y + 1, output.height);
}

}  // namespace

void crop_and_resize(const ImageView& image, const Box& box, const RgbView& output, const Padding& padding) {
  const RgbView interior = {get_pixel(output, padding.left, padding.top), output.width - padding.left - padding.right,
                            output.height - padding.top - padding.bottom, output.row_stride};
  if (image.quarter_turns) {
    resample_rotated(image, box, interior);
  } else {
    resample(image, box, interior);
  }
  if (interior.width < output.width || interior.height < output.height) replicate_edges(output, padding);
}

}  // namespace fewsight

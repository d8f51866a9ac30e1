// Vectors of uint16 lanes, with the operations that the compiler's vector extension lacks.
// Both instruction sets give bit-identical results.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#include <immintrin.h>
#define FEWSIGHT_AVX2 __attribute__((target("avx2")))
// Templates that pass 256-bit vectors are always inlined into an AVX2 function, so their ABI is irrelevant.
#pragma GCC diagnostic ignored "-Wpsabi"
#endif

#ifdef __clang__
#define FEWSIGHT_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FEWSIGHT_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a){__VA_ARGS__})
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a uint16 lane is read as two bytes, low byte first");

namespace fewsight {

// Shuffles operate within a segment: 128 bits, or 8 lanes.
constexpr int kSegmentLanes = 8;

// One lane value, stored twice: x86 broadcasts 32 bits from memory without a shuffle.
struct LanePair {
  uint32_t bits;
  explicit LanePair(long value = 0) : bits(static_cast<uint16_t>(value) * 0x10001u) {}
};

// Not memcpy, which GCC splits into 128-bit moves through the stack.
template <typename Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector vector;
};

template <typename Vector>
Vector load(const void* source) {
  return static_cast<const Unaligned<Vector>*>(source)->vector;
}

template <typename Vector>
void store(void* target, const Vector& vector) {
  static_cast<Unaligned<Vector>*>(target)->vector = vector;
}

// One segment, in portable code that compiles to SSE2 or NEON.
struct Baseline {
  static constexpr int kLanes = kSegmentLanes;
  using Vector = uint16_t __attribute__((vector_size(16)));
  using SignedVector = int16_t __attribute__((vector_size(16)));
  using WideVector = uint32_t __attribute__((vector_size(32)));

  static Vector broadcast(LanePair pair) { return Vector{} + static_cast<uint16_t>(pair.bits); }
  // Returns (a * b) >> 16.
  static Vector multiply_high(Vector a, Vector b) {
    const WideVector product = __builtin_convertvector(a, WideVector) * __builtin_convertvector(b, WideVector);
    return __builtin_convertvector(product >> 16, Vector);
  }
  static Vector interleave_low(Vector a, Vector b) { return FEWSIGHT_SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
  static Vector interleave_high(Vector a, Vector b) { return FEWSIGHT_SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15); }
  // Consecutive segments are `stride` elements apart in memory.
  static Vector load_segments(const uint16_t* source, std::ptrdiff_t /*stride*/) { return load<Vector>(source); }
  static void store_segments(uint8_t* target, std::ptrdiff_t /*stride*/, Vector vector) { store(target, vector); }
};

#ifdef FEWSIGHT_AVX2
struct Avx2 {
  static constexpr int kLanes = 2 * kSegmentLanes;
  using Vector = uint16_t __attribute__((vector_size(32)));
  using SignedVector = int16_t __attribute__((vector_size(32)));

  FEWSIGHT_AVX2 static Vector broadcast(LanePair pair) {
    return Vector(_mm256_set1_epi32(static_cast<int>(pair.bits)));
  }
  FEWSIGHT_AVX2 static Vector multiply_high(Vector a, Vector b) {
    return Vector(_mm256_mulhi_epu16(__m256i(a), __m256i(b)));
  }
  FEWSIGHT_AVX2 static Vector interleave_low(Vector a, Vector b) {
    return Vector(_mm256_unpacklo_epi16(__m256i(a), __m256i(b)));
  }
  FEWSIGHT_AVX2 static Vector interleave_high(Vector a, Vector b) {
    return Vector(_mm256_unpackhi_epi16(__m256i(a), __m256i(b)));
  }
  FEWSIGHT_AVX2 static Vector load_segments(const uint16_t* source, std::ptrdiff_t stride) {
    return Vector(_mm256_inserti128_si256(_mm256_castsi128_si256(__m128i(load<Baseline::Vector>(source))),
                                          __m128i(load<Baseline::Vector>(source + stride)), 1));
  }
  FEWSIGHT_AVX2 static void store_segments(uint8_t* target, std::ptrdiff_t stride, Vector vector) {
    store(target, Baseline::Vector(_mm256_castsi256_si128(__m256i(vector))));
    store(target + stride, Baseline::Vector(_mm256_extracti128_si256(__m256i(vector), 1)));
  }
};

template <typename Kernel>
FEWSIGHT_AVX2 __attribute__((flatten)) auto run_with_avx2(const Kernel& kernel) {
  return kernel(Avx2{});
}
#endif

// Tests clear this, to run the code that ARM hosts use.
inline bool is_avx2_allowed = true;

// Calls `kernel` with the best instruction set of this CPU.
template <typename Kernel>
__attribute__((flatten)) auto dispatch_simd(const Kernel& kernel) {
#ifdef FEWSIGHT_AVX2
  if (is_avx2_allowed && __builtin_cpu_supports("avx2")) return run_with_avx2(kernel);
#endif
  return kernel(Baseline{});
}

// Transposes the 8x8 matrix in each segment, by three perfect shuffles.
template <typename Simd>
void transpose_segments(typename Simd::Vector (&rows)[kSegmentLanes]) {
  for (int round = 0; round < 3; ++round) {
    typename Simd::Vector shuffled[kSegmentLanes];
    for (int i = 0; i < kSegmentLanes / 2; ++i) {
      shuffled[2 * i] = Simd::interleave_low(rows[i], rows[i + kSegmentLanes / 2]);
      shuffled[2 * i + 1] = Simd::interleave_high(rows[i], rows[i + kSegmentLanes / 2]);
    }
    for (int i = 0; i < kSegmentLanes; ++i) rows[i] = shuffled[i];
  }
}

}  // namespace fewsight

// Vectors as wide as the instruction set that this file is compiled for, and the functions on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
// Unrolled early, a loop over a small array lets it live in registers.
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

INLINE Floats splat(float x) { return x - Floats{}; }
// One word in every lane, with its bits untouched.
INLINE Floats broadcast(const float* word) { return (Floats)(*(const uint32_t*)word | Bits{}); }
INLINE Floats maximum(Floats a, Floats b) {
#ifdef __AVX512F__
  return _mm512_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// The first `count` lanes of `x`, then `rest`.
INLINE Floats first_lanes(Floats x, Index count, float rest = 0) {
  return count == kLanes ? x : (lane_numbers() < int32_t(count) ? x : splat(rest));
}

// Calls body(offset, count) for each vector of `size` elements. Only the last may be short.
template <class Body>
INLINE void for_lanes(Index size, Body body) {
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

INLINE float sum_of(Floats x) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(x);
#else
  for (int half = kLanes / 2; half; half /= 2)
    for (int i = 0; i < half; i++) x[i] += x[i + half];
  return x[0];
#endif
}

INLINE float max_of(Floats x) {
#ifdef __AVX512F__
  return _mm512_reduce_max_ps(x);
#else
  float largest = x[0];
  for (int i = 1; i < kLanes; i++) largest = std::max(largest, x[i]);
  return largest;
#endif
}

// The nearest bfloat16, ties to even.
INLINE Floats rounded(Floats x) {
  Bits bits = (Bits)x;
  return (Floats)((x == x ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000) & 0xffff0000);
}

// Reading and writing the first `count` lanes, at any alignment. The other lanes read as zero.
template <class Vector>
INLINE Vector load_lanes(const void* from, Index count) {
  typedef Vector Unaligned __attribute__((aligned(1)));
  if (count == kLanes) return *(const Unaligned*)from;
#ifdef __AVX512F__
  if constexpr (sizeof(Vector) == 64) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else return (Vector)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
#else
  Vector x{};
  std::memcpy(&x, from, sizeof(x[0]) * count);
  return x;
#endif
}

template <class Vector>
INLINE void store_lanes(void* to, Vector x, Index count) {
  typedef Vector Unaligned __attribute__((aligned(1)));
  if (count == kLanes) return void(*(Unaligned*)to = x);
#ifdef __AVX512F__
  if constexpr (sizeof(Vector) == 64) _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
  else _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)x);
#else
  Vector spilled = x;
  std::memcpy(to, &spilled, sizeof(x[0]) * count);
#endif
}

INLINE Floats load(const float* from, Index count = kLanes) { return load_lanes<Floats>(from, count); }

INLINE Floats load(const uint16_t* from, Index count = kLanes) {
  Halves x = load_lanes<Halves>(from, count);
#if defined(__AVX512F__)
  return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#elif defined(__AVX2__)
  return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)x) << 16);
#else
  return (Floats)(__builtin_convertvector(x, Bits) << 16);
#endif
}

INLINE void store(float* to, Floats x, Index count = kLanes) { store_lanes(to, x, count); }

INLINE void store(uint16_t* to, Floats x, Index count = kLanes) {
#ifdef __AVX512BF16__
  store_lanes(to, (Halves)_mm512_cvtneps_pbh(x), count);
#else
  store_lanes(to, __builtin_convertvector((Bits)rounded(x) >> 16, Halves), count);
#endif
}

// A tensor's memory, read and written as float32 whatever it holds. A null one stands for an absent argument.
struct Array {
  enum Type : Index { kFloat32, kBfloat16 };
  void* data;
  Type type;

  explicit operator bool() const { return data; }
  Index item_size() const { return type == kBfloat16 ? 2 : 4; }
  Array operator+(Index offset) const { return {data ? (char*)data + offset * item_size() : nullptr, type}; }

  INLINE Floats get(Index i, Index count = kLanes) const {
    return type == kBfloat16 ? load((uint16_t*)data + i, count) : load((float*)data + i, count);
  }
  INLINE void set(Index i, Floats x, Index count = kLanes) const {
    type == kBfloat16 ? store((uint16_t*)data + i, x, count) : store((float*)data + i, x, count);
  }
};

INLINE Array floats(const float* data) { return {(void*)data, Array::kFloat32}; }

INLINE void copy(Array from, Array to, Index size) {
  for_lanes(size, [&](Index i, Index n) INLINED { to.set(i, from.get(i, n), n); });
}

// For x up to 88, within 2 ulp. It keeps NaN, and is zero below e^-60, so that no denormal slows a product.
INLINE Floats exponential(Floats x) {
  Floats shifted = x * 1.44269504f + 12582912.f;  // 1.5 * 2^23 leaves the rounded integer in the low bits
  Floats whole = shifted - 12582912.f;
  Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = ((r * 1.38146130e-3f + 8.36871006e-3f) * r + 4.16683874e-2f) * r + 1.66665212e-1f;
  series = ((series * r + 4.99999940e-1f) * r + 1.f) * r + 1.f;
  Floats result = series * (Floats)(((Bits)shifted + 127) << 23);
  return x < -60.f ? Floats{} : result;
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(x < -60.f ? splat(60.f) : -x)); }

// Dropout's factors: a hash of the seed, the row and the column, so the backward pass needs no stored mask.
class DropoutRow {
 public:
  DropoutRow(uint64_t seed, uint64_t row, double probability)
      : threshold_(uint32_t(std::min(probability * 4294967296., 4294967295.))),
        kept_(probability < 1 ? 1 / (1 - probability) : 0) {
    key_ = seed + (row + 1) * 0x9e3779b97f4a7c15;  // SplitMix64
    key_ = (key_ ^ (key_ >> 30)) * 0xbf58476d1ce4e5b9;
    key_ = (key_ ^ (key_ >> 27)) * 0x94d049bb133111eb;
    key_ ^= key_ >> 31;
  }

  INLINE Floats factors(Index column) const {
    Bits x = (Bits)lane_numbers() + uint32_t(column + key_);
    x = (x ^ (x >> 16)) * 0x7feb352d + uint32_t(key_ >> 32);
    x = (x ^ (x >> 15)) * 0x846ca68b;
    return (x ^ (x >> 16)) >= threshold_ ? splat(kept_) : Floats{};
  }

 private:
  uint64_t key_;
  uint32_t threshold_;
  float kept_;
};

// Threads, working memory and oneDNN, as the kernels use them.
//
// Each exported function trusts its arguments, which Python has checked, and returns a `Status`. Work is divided by
// thread number alone and sums are taken in a fixed order, so a result never depends on timing.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default"))) int

enum Status { kDone, kOutOfMemory, kOneDnnFailed };

INLINE Index divide_up(Index size, Index unit) { return (size + unit - 1) / unit; }
INLINE Index round_up(Index size, Index unit) { return divide_up(size, unit) * unit; }

// Uninitialised memory, aligned to a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size) : data_((T*)std::aligned_alloc(64, round_up(size * sizeof(T) + 1, 64))) {
    if (!data_) throw kOutOfMemory;
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(data_); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

// Runs `body`, and turns what it throws into a status.
template <class Body>
int guarded(Body body) {
  try {
    body();
    return kDone;
  } catch (Status status) {
    return status;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

// How many threads are worth waking for about `work` simple operations.
Index threads_for(Index work);
// While one exists, the kernels that its thread calls wake no others.
struct OneThread {
  OneThread();
  ~OneThread();
};
void run_on_threads(Index threads, int (*task)(void* context, Index part), void* context);

// Calls body(part) for each part below `threads`, in parallel.
template <class Body>
void parallel(Index threads, Body body) {
  auto task = [](void* context, Index part) { return guarded([&] { (*(Body*)context)(part); }); };
  run_on_threads(threads, task, &body);
}

// Calls body(begin, end, part) on `threads` consecutive ranges that cover `size`.
template <class Body>
void parallel_ranges(Index size, Index threads, Body body) {
  parallel(threads, [&](Index part) { body(size * part / threads, size * (part + 1) / threads, part); });
}

// Calls body(row) for each row, in parallel where `width` makes that pay.
template <class Body>
int for_rows(Index rows, Index width, Body body) {
  return guarded([&] {
    parallel_ranges(rows, threads_for(rows * width), [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; row++) body(row);
    });
  });
}

// Calls body(offset, count) for each vector of a flat array, in parallel.
template <class Body>
int for_elements(Index size, Body body) {
  constexpr Index kBlock = 4096;
  return for_rows(divide_up(size, kBlock), kBlock, [&](Index block) {
    const Body local = body;  // a copy that no store can alias, so its captures stay in registers
    Index start = block * kBlock;
    for_lanes(std::min(kBlock, size - start), [&](Index i, Index n) INLINED { local(start + i, n); });
  });
}

// Sums over rows, such as a bias's gradient: one partial sum for each thread, added in order at the end.
class ColumnSums {
 public:
  ColumnSums(Index threads, Index width)
      : threads_(threads), width_(width), stride_(round_up(width, 32)), sums_(threads * stride_) {
    std::fill_n((float*)sums_, threads * stride_, 0.f);
  }
  // Padded, so that whole vectors may be added to it.
  float* of(Index part) const { return sums_ + part * stride_; }
  void write(float* out, bool accumulate) const {
    for (Index i = 0; out && i < width_; i++) {
      float sum = 0;
      for (Index part = 0; part < threads_; part++) sum += of(part)[i];
      out[i] = accumulate ? out[i] + sum : sum;
    }
  }

 private:
  Index threads_, width_, stride_;
  Buffer<float> sums_;
};

INLINE void add_to(float* sum, Floats x, Index count = kLanes) { store(sum, load(sum, count) + x, count); }

// A row-major matrix whose rows lie `stride` elements apart, or the transpose of one.
struct Matrix {
  Array values;
  Index stride;
  bool transposed = false;

  Array at(Index i, Index j) const { return values + (transposed ? j * stride + i : i * stride + j); }
};

bool has_bfloat16_products();
bool has_amx();

// c[m, n] (+)= a[m, k] b[k, n] on all threads. `a` and `b` have one type.
void onednn_multiply(Index m, Index n, Index k, Matrix a, Matrix b, float* c, Index c_stride, bool accumulate);

// c[m, n] (+)= a[m, k] b[k, n] on the calling thread. Each new shape compiles a kernel, so use few.
void multiply_tile(Index m, Index n, Index k, Matrix a, Matrix b, float* c, Index c_stride, bool accumulate);

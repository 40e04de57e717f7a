// Weights rearranged for generation, and matmuls with them.
//
// A matrix is cut into panels of `kPanel` columns, each contiguous, so a matmul reads memory in order. Every result is
// summed from the first input to the last. It depends neither on the other rows nor on the number of threads.
#pragma once

#include "activation.h"
#include "runtime.h"

constexpr Index kPanel = 2 * kLanes;
constexpr Index kGroup = 32;  // inputs that share a scale at 8 bits; all matrices are padded to whole groups
constexpr Index kMostRows = 64;  // that are multiplied in one pass over a matrix

// In the order of `STORAGES` in cpu/decoder.py. The last is float32 arithmetic on weights that bfloat16 holds exactly.
enum Storage : Index { kAsFloat32, kAsBfloat16, kAsInt8, kAsUpperHalves };

constexpr bool is_half(Storage storage) { return storage == kAsBfloat16 || storage == kAsUpperHalves; }

// Mirrored in cpu/decoder.py.
struct Packed {
  char* data;
  Storage storage;
  Index inputs, outputs;
  Index gated;  // whether the source has `outputs` columns of gates, then as many of values; a panel has half of each
  Activation activation;
  const float* bias;  // in the source's order, or null

  Index depth() const { return round_up(inputs, kGroup); }
  Index panels() const { return divide_up(outputs, gated ? kLanes : kPanel); }
  // Two bfloat16 inputs lie side by side. Before each group of 8-bit weights stand its scales, in bfloat16.
  Index group_bytes() const { return kPanel * (storage == kAsInt8 ? kGroup + 2 : kGroup * 4 >> is_half(storage)); }
  Index panel_bytes() const { return depth() / kGroup * group_bytes(); }
};

// sums[rows, panels * kPanel] (+)= x[rows, depth] weights, whose panels lie `panel_bytes` apart.
// With one panel, that is its size, and as many bytes are fetched from `ahead`.
struct Product {
  const float* x;
  Index x_stride, rows, depth;
  const char* weights;
  Index panels, panel_bytes;
  float* sums;
  Index sums_stride;
  bool accumulate;  // only for float32
  const char* ahead;
};

void multiply_panels(Storage storage, Product product);

// out = activation(x weights + bias), as one thread sees it. The columns are divided into parts, and those into tasks.
// Past its width, a row of `x` has zeros up to the depth.
class Multiplication {
 public:
  // `scratch` holds `kMostRows` rows of half the depth. A part's last task fetches the first weights of `next`.
  Multiplication(const Packed& matrix, const float* x, Index x_stride, Index rows, float* out, Index out_stride,
                 Index parts, float* scratch, const Packed& next);
  Index tasks(Index part) const { return passes_ * apart(part); }
  // `direction` is 1 or -1, towards the task that this thread is likely to run next.
  void run(Index part, Index task, Index direction);

 private:
  Index begin(const Packed& matrix, Index part) const { return matrix.panels() * part / parts_; }
  // Panels that are taken at once lie this far apart, so that each stream goes on where it left off.
  Index apart(Index part) const { return divide_up(begin(m, part + 1) - begin(m, part), together_); }

  const Packed &m, &next_;
  const float* x_;
  float *out_, *scratch_;
  const Index x_stride_, out_stride_, rows_, parts_, passes_, together_;
  Index rounded_pass_ = -1;  // whose rows `scratch_` holds in bfloat16
};

// out += scale * the weights of one output, which is how a table is looked up.
void add_column(const Packed& matrix, Index column, float scale, float* out);

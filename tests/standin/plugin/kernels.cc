// Registers each of Paddle's dense CPU kernels again, for the device.
#include "kernels.h"

#include <fnmatch.h>

#include <algorithm>

#include "paddle/phi/common/scalar.h"

namespace standin {
namespace {

using phi::Backend;
constexpr auto kAnyLayout = phi::DataLayout::ALL_LAYOUT;

// These keep their own half-precision versions. All others compute in float32 and round the result.
bool only_moves_bits(const std::string& name) {
  static const char* patterns[] = {
      "assign*", "cast", "coalesce_tensor", "concat", "contiguous", "data", "depend", "fill*", "full*",
      "index_elementwise_get", "index_elementwise_put*", "isfinite", "isinf", "isnan", "set", "set_value*", "share_*",
      "slice", "split*", "squeeze*", "stack", "strided_*", "transfer_layout", "transpose", "unsqueeze*",
  };
  auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
  return std::any_of(std::begin(patterns), std::end(patterns), matches);
}

// The CPU's raises for an index out of range. Paddle's gradient of the split cross-entropy on custom devices needs a
// row of zeros there.
template <class Index>
void one_hot(const phi::DeviceContext& context, const DenseTensor& x, const phi::Scalar& depth, DenseTensor* out) {
  int64_t classes = depth.to<int64_t>();
  phi::DDim dims = out->dims();
  dims[dims.size() - 1] = classes;
  out->Resize(dims);
  auto rows = static_cast<float*>(context.Alloc(out, DataType::FLOAT32));
  std::fill_n(rows, out->numel(), 0.0f);
  for (int64_t row = 0; row < x.numel(); row++) {
    Index index = static_cast<const Index*>(x.data())[row];
    if (0 <= index && index < classes) rows[row * classes + index] = 1;
  }
}

// Paddle has this for custom devices, but not in bfloat16, and the CPU's only raises.
void c_identity(const phi::DeviceContext&, const DenseTensor& x, int, bool, bool, DenseTensor* out) { *out = x; }

void replace_if_unfit(DeviceKernel& kernel) {
  void*& function = kernel.cpu.variadic_fn_;
  if (kernel.name == "c_identity") function = reinterpret_cast<void*>(c_identity);
  if (kernel.name == "one_hot") {
    function = reinterpret_cast<void*>(kernel.type == DataType::INT64 ? one_hot<int64_t> : one_hot<int32_t>);
  }
}

// Paddle moves and casts a call's arguments to what the kernel declares.
void declare_arguments(phi::Kernel& wrapper, const DeviceKernel& kernel, Backend backend) {
  for (auto* arguments : {&wrapper.args_def_.input_defs_, &wrapper.args_def_.output_defs_}) {
    for (phi::TensorArgDef& argument : *arguments) {
      if (argument.backend == Backend::CPU) argument.backend = backend;
      if (kernel.widens && argument.dtype == DataType::FLOAT32) argument.dtype = kernel.type;
    }
  }
  if (kernel.name == "adam" || kernel.name == "adamw") {
    constexpr int kBeta1Power = 6, kBeta2Power = 7, kSkipUpdate = 9;  // As on a GPU, these may stay on the host.
    for (int index : {kBeta1Power, kBeta2Power, kSkipUpdate}) wrapper.InputAt(index).backend = Backend::ALL_BACKEND;
  }
}

const phi::Kernel* find_kernel(const phi::KernelKeyMap& kernels, Backend backend, DataType type) {
  auto found = kernels.find(phi::KernelKey(backend, kAnyLayout, type));
  return found == kernels.end() ? nullptr : &found->second;
}

// What the device gets of one operation.
std::vector<DeviceKernel> choose_kernels(const std::string& name, const phi::KernelKeyMap& kernels) {
  const phi::Kernel* float32 = find_kernel(kernels, Backend::CPU, DataType::FLOAT32);
  auto widens = [&, moves_bits = only_moves_bits(name)](DataType type) {
    return is_half(type) && float32 && !(moves_bits && find_kernel(kernels, Backend::CPU, type));
  };
  std::vector<DeviceKernel> chosen;
  for (auto& [key, kernel] : kernels) {
    if (key.backend() == Backend::CPU && key.layout() == kAnyLayout && !widens(key.dtype())) {
      chosen.push_back({name, kernel, key.dtype(), false, {}, {}});
    }
  }
  for (DataType half : {DataType::FLOAT16, DataType::BFLOAT16}) {
    if (widens(half)) chosen.push_back({name, *float32, half, true, {}, {}});
  }
  return chosen;
}

}  // namespace

void install_kernels(const char* device_name) {
  Backend backend = phi::TransToPhiBackend(phi::CustomPlace(device_name, 0));
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    for (DeviceKernel& kernel : choose_kernels(name, kernels)) {
      // Where Paddle has a kernel for all custom devices, that one is tested.
      if (find_kernel(kernels, Backend::CUSTOM, kernel.type) || !read_signature(kernel)) continue;
      replace_if_unfit(kernel);
      phi::Kernel wrapper = wrap(kernel);
      declare_arguments(wrapper, kernel, backend);
      kernels[phi::KernelKey(backend, kAnyLayout, kernel.type)] = wrapper;
      tally("registered");
    }
  }
}

}  // namespace standin

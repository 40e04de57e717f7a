// Paddle's CPU kernels, run on device tensors. These files reach into Paddle's classes, so they are built with
// -fno-access-control.
#pragma once

#include <any>  // Paddle's headers use it without including it.
#include <map>
#include <memory>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "standin.h"

namespace standin {

using phi::DataType;
using phi::DenseTensor;

inline bool is_half(DataType type) { return type == DataType::FLOAT16 || type == DataType::BFLOAT16; }

// How a kernel takes one of its tensor arguments.
enum class Form { kTensor, kOptional, kList, kOptionalList };

// A CPU kernel as it is registered for the device, in one type.
struct DeviceKernel {
  std::string name;
  phi::Kernel cpu;
  DataType type;
  bool widens;  // `type` is a half type, and `cpu` is the float32 kernel.
  std::vector<Form> inputs, outputs;
};

// host_call.cc

// One call of a kernel. The CPU kernel is shown a host tensor in place of each argument. That is an alias of the
// device's memory, not a copy, which keeps in-place operations, views and fused buffers right.
class HostCall {
 public:
  HostCall(const DeviceKernel& kernel, const phi::DeviceContext& caller);
  phi::CPUContext& context() const { return context_; }
  const DenseTensor* input(const DenseTensor* tensor);
  DenseTensor* output(DenseTensor* tensor);
  DataType attribute(DataType type) const { return kernel_.widens && is_half(type) ? DataType::FLOAT32 : type; }
  // Hands what the kernel wrote to the real outputs.
  void finish();

 private:
  using Memory = std::shared_ptr<phi::Allocation>;
  struct Shadow {
    DenseTensor tensor;
    DenseTensor* output = nullptr;
    DataType widened_from = DataType::UNDEFINED;
  };

  Shadow& shadow_of(const DenseTensor& real, bool is_input);
  void check_input(const DenseTensor& real) const;
  void widen(Shadow& shadow, bool is_input);
  void narrow(const Shadow& shadow);
  void round_to_tf32(DenseTensor& factor);
  Memory on_the_device(const DenseTensor& result);

  const DeviceKernel& kernel_;
  const phi::CustomContext& device_;
  phi::CPUContext& context_;
  std::map<const DenseTensor*, Shadow> shadows_;
  // Tensors that share memory must go on sharing it, on the way in and on the way out.
  std::map<phi::Allocation*, Memory> aliases_, uploads_;
  bool uses_tf32_ = false;
};

// entry_points.cc

// Fills in the forms. False for a signature that cannot be passed on, such as one with sparse tensors.
bool read_signature(DeviceKernel& kernel);
// A copy of the CPU's kernel whose entry points go through a HostCall.
phi::Kernel wrap(const DeviceKernel& kernel);

}  // namespace standin

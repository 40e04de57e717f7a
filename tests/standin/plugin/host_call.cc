// Showing device tensors to a CPU kernel, and taking its results back.
#include <algorithm>

#include "kernels.h"

// CUDA's two switches, which Python sets through ctypes.
extern "C" {
bool standin_tf32_cublas = false, standin_tf32_cudnn = false;
}

namespace standin {
namespace {

constexpr int kBitsThatTf32Drops = 13;
// cuBLAS leaves thin matmuls to kernels that do not round, so a decoding step and a full pass disagree.
constexpr int64_t kFewestTf32Rows = 8;

struct HostAlias : phi::Allocation {
  explicit HostAlias(std::shared_ptr<phi::Allocation> memory)
      : phi::Allocation(to_host(memory->ptr()), memory->size(), phi::CPUPlace()), real(std::move(memory)) {}
  std::shared_ptr<phi::Allocation> real;
};

// A context of our own, since it gets the device's generator.
phi::CPUContext& thread_context() {
  static thread_local phi::CPUContext* context = [] {
    phi::DeviceContext* shared = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
    auto own = new phi::CPUContext();
    own->SetAllocator(&shared->GetAllocator());
    own->SetHostAllocator(&shared->GetHostAllocator());
    own->SetZeroAllocator(&shared->GetZeroAllocator());
    own->SetHostZeroAllocator(&shared->GetHostZeroAllocator());
    own->SetHostGenerator(shared->GetHostGenerator());
    return own;
  }();
  return *context;
}

// Not the caller's own context, since a process group's has no generator.
const phi::CustomContext& main_context(const phi::DeviceContext& caller) {
  if (lost_in_fork()) PADDLE_THROW(common::errors::External("stand-in: the device does not survive a fork"));
  return *static_cast<const phi::CustomContext*>(phi::DeviceContextPool::Instance().Get(caller.GetPlace()));
}

bool has_memory(const DenseTensor& tensor) { return tensor.holder_ && tensor.holder_->ptr(); }

char* first_byte(const DenseTensor& tensor) { return to_host(tensor.holder_->ptr()) + tensor.meta_.offset; }

bool is_matmul(const std::string& name) { return name.rfind("matmul", 0) == 0 || name.rfind("linear", 0) == 0; }

bool takes_tf32(const DeviceKernel& kernel, const DenseTensor& first) {
  if (kernel.type != DataType::FLOAT32 || first.dims().size() < 2) return false;
  if (kernel.name.rfind("conv", 0) == 0) return standin_tf32_cudnn;
  int64_t columns = first.dims()[first.dims().size() - 1];
  return standin_tf32_cublas && is_matmul(kernel.name) && first.numel() >= kFewestTf32Rows * columns;
}

}  // namespace

HostCall::HostCall(const DeviceKernel& kernel, const phi::DeviceContext& caller)
    : kernel_(kernel), device_(main_context(caller)), context_(thread_context()) {
  context_.SetGenerator(device_.GetGenerator());
  wait_for(static_cast<C_Stream>(static_cast<void*>(static_cast<const phi::CustomContext&>(caller).stream())));
  tally("kernel");
  static bool counts_each = setting("STANDIN_KERNELS");  // Read once, as kernels are many.
  if (counts_each) tally("k:" + kernel.name + ":" + phi::DataTypeToString(kernel.type));
}

const DenseTensor* HostCall::input(const DenseTensor* tensor) {
  if (!tensor) return nullptr;
  if (shadows_.empty()) uses_tf32_ = takes_tf32(kernel_, *tensor);
  return &shadow_of(*tensor, true).tensor;
}

DenseTensor* HostCall::output(DenseTensor* tensor) {
  if (!tensor) return nullptr;
  Shadow& shadow = shadow_of(*tensor, false);
  shadow.output = tensor;
  return &shadow.tensor;
}

HostCall::Shadow& HostCall::shadow_of(const DenseTensor& real, bool is_input) {
  auto [position, is_new] = shadows_.try_emplace(&real);
  Shadow& shadow = position->second;
  if (!is_new) return shadow;
  if (is_input && has_memory(real)) check_input(real);
  shadow.tensor.meta_ = real.meta_;
  if (real.holder_ && real.holder_->place().GetType() == phi::AllocationType::CUSTOM) {
    Memory& alias = aliases_[real.holder_.get()];
    if (!alias) alias = std::make_shared<HostAlias>(real.holder_);
    shadow.tensor.holder_ = alias;
  } else if (is_input) {
    shadow.tensor.holder_ = real.holder_;
  }
  if (!is_input && !has_memory(real)) shadow.tensor.meta_.offset = 0;
  if (kernel_.widens && is_half(real.dtype())) widen(shadow, is_input);
  if (uses_tf32_ && is_input && has_memory(real) && real.dims().size() > 1) round_to_tf32(shadow.tensor);
  return shadow;
}

void HostCall::check_input(const DenseTensor& real) const {
  const phi::Place& place = real.holder_->place();
  if (place.GetType() == phi::AllocationType::CUSTOM && place != device_.GetPlace()) {
    PADDLE_THROW(common::errors::InvalidArgument("stand-in: %s got a tensor of another device", kernel_.name));
  }
  // Widening would hide a mixture of types that a real kernel refuses.
  if (kernel_.widens && real.dtype() != kernel_.type && (is_half(real.dtype()) || real.dtype() == DataType::FLOAT32)) {
    std::string mixture =
        kernel_.name + ":" + phi::DataTypeToString(kernel_.type) + "+" + phi::DataTypeToString(real.dtype());
    tally("mixed:" + mixture);
    if (is_matmul(kernel_.name)) {
      PADDLE_THROW(common::errors::InvalidArgument("stand-in: operands of two types in %s", mixture));
    }
  }
}

void HostCall::widen(Shadow& shadow, bool is_input) {
  DenseTensor &wide = shadow.tensor, half = shadow.tensor;
  shadow.widened_from = half.dtype();
  wide.holder_ = nullptr;
  wide.meta_.dtype = DataType::FLOAT32;
  wide.meta_.offset = 0;
  int64_t count = half.numel();
  if (has_memory(half) && count > 0 && half.holder_->size() >= half.meta_.offset + 2 * count) {
    auto values = static_cast<float*>(context_.Alloc(&wide, DataType::FLOAT32));
    if (half.dtype() == DataType::FLOAT16) {
      std::copy_n(reinterpret_cast<Float16*>(first_byte(half)), count, values);
    } else {
      std::copy_n(reinterpret_cast<BFloat16*>(first_byte(half)), count, values);
    }
  } else if (half.holder_ && is_input) {  // It is empty, or is passed only for its shape.
    wide.holder_ = std::make_shared<phi::Allocation>(nullptr, 0, phi::CPUPlace());
  }
}

void HostCall::narrow(const Shadow& shadow) {
  auto values = reinterpret_cast<const float*>(first_byte(shadow.tensor));
  shadow.output->Resize(shadow.tensor.dims());
  char* half = to_host(device_.Alloc(shadow.output, shadow.widened_from));
  if (shadow.widened_from == DataType::FLOAT16) {
    std::copy_n(values, shadow.tensor.numel(), reinterpret_cast<Float16*>(half));
  } else {
    std::copy_n(values, shadow.tensor.numel(), reinterpret_cast<BFloat16*>(half));
  }
}

void HostCall::round_to_tf32(DenseTensor& factor) {
  tally("tf32");
  DenseTensor exact = factor;
  auto values = reinterpret_cast<const float*>(first_byte(exact));
  factor.holder_ = nullptr;
  factor.meta_.offset = 0;
  std::transform(values, values + exact.numel(), static_cast<float*>(context_.Alloc(&factor, DataType::FLOAT32)),
                 [](float value) { return from_bits(rounded_bits(value, kBitsThatTf32Drops)); });
}

HostCall::Memory HostCall::on_the_device(const DenseTensor& result) {
  if (auto alias = dynamic_cast<HostAlias*>(result.holder_.get())) return alias->real;
  Memory& upload = uploads_[result.holder_.get()];
  if (upload) return upload;
  size_t bytes = has_memory(result) ? result.holder_->size() : 0;
  if (result.meta_.is_contiguous() && result.numel() >= 0) {
    bytes = std::min(bytes, result.meta_.offset + result.numel() * phi::SizeOf(result.dtype()));
  }
  upload = const_cast<phi::Allocator&>(bytes ? device_.GetAllocator() : device_.GetZeroAllocator()).Allocate(bytes);
  if (bytes) memcpy(to_host(upload->ptr()), result.holder_->ptr(), bytes);
  return upload;
}

void HostCall::finish() {
  for (auto& [real, shadow] : shadows_) {
    DenseTensor *output = shadow.output, &result = shadow.tensor;
    if (!output) continue;
    if (!result.holder_) {
      output->meta_.dims = result.meta_.dims;
      output->meta_.strides = result.meta_.strides;
    } else if (shadow.widened_from != DataType::UNDEFINED && result.dtype() == DataType::FLOAT32) {
      narrow(shadow);
    } else {
      output->meta_ = result.meta_;
      // They are equal for a host tensor that was updated in place, as Adam's powers of beta are.
      if (result.holder_ != output->holder_) output->holder_ = on_the_device(result);
    }
  }
}

}  // namespace standin

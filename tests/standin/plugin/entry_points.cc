// The two ways in which Paddle calls a kernel. Each swaps the arguments for a HostCall's and calls the CPU's kernel.
//
// A static program passes a KernelContext. An eager call passes the kernel's own C++ arguments, and there are hundreds
// of signatures. Under the System V ABI one function can take them all: every argument is a word (six in registers,
// the rest on the stack) or a float in xmm0 to xmm6. Each kernel gets a stub that puts its number in xmm7.
#include "kernels.h"

namespace standin {
namespace {

using Word = uint64_t;
constexpr size_t kRegisterWords = 6, kStackWords = 56, kFloatRegisters = 7;
struct Stack {
  Word words[kStackWords];
};
struct Words {
  Word registers[kRegisterWords];
  Stack stack;
};

// The assembly below repeats these two numbers.
constexpr size_t kStubs = 12000, kStubBytes = 16;
extern "C" __attribute__((visibility("hidden"))) char standin_stubs[];
asm(R"(
  .pushsection .text
  .balign 16
standin_stubs:
  .set number, 0
  .rept 12000
    movl $number, %eax
    movq %rax, %xmm7
    jmp standin_eager_call
    .balign 16
    .set number, number + 1
  .endr
  .popsection
)");

auto& wrapped_kernels = *new std::deque<DeviceKernel>;

bool is_float(phi::AttributeType type) {
  return type == phi::AttributeType::FLOAT32 || type == phi::AttributeType::FLOAT64;
}

// Swaps an eager call's words. It owns the lists and optionals that the new words point to.
class EagerArguments {
 public:
  EagerArguments(const DeviceKernel& kernel, HostCall& call, Word* word) : call_(call) {
    *word++ = reinterpret_cast<Word>(&call.context());
    for (Form form : kernel.inputs) {
      *word = reinterpret_cast<Word>(input(form, reinterpret_cast<const void*>(*word)));
      word++;
    }
    for (const auto& attribute : kernel.cpu.args_def().attribute_defs()) {
      if (attribute.type_index == phi::AttributeType::DATA_TYPE) {
        *word = static_cast<Word>(call.attribute(static_cast<DataType>(static_cast<int>(*word))));
      }
      if (!is_float(attribute.type_index)) word++;
    }
    for (Form form : kernel.outputs) {
      *word = reinterpret_cast<Word>(output(form, reinterpret_cast<void*>(*word)));
      word++;
    }
  }

 private:
  using List = std::vector<const DenseTensor*>;

  const void* input(Form form, const void* given) {
    if (form == Form::kTensor) return call_.input(static_cast<const DenseTensor*>(given));
    if (form == Form::kList) return input_list(*static_cast<const List*>(given)).get_ptr();
    if (form == Form::kOptional) {
      auto& tensor = *static_cast<const paddle::optional<DenseTensor>*>(given);
      return tensor ? &optionals_.emplace_back(*call_.input(tensor.get_ptr())) : given;
    }
    auto& list = *static_cast<const paddle::optional<List>*>(given);
    return list ? &input_list(*list) : given;
  }

  paddle::optional<List>& input_list(List tensors) {
    for (auto& tensor : tensors) tensor = call_.input(tensor);
    return input_lists_.emplace_back(tensors);
  }

  void* output(Form form, void* given) {
    if (form == Form::kTensor) return call_.output(static_cast<DenseTensor*>(given));
    auto& tensors = output_lists_.emplace_back(*static_cast<std::vector<DenseTensor*>*>(given));
    for (auto& tensor : tensors) tensor = call_.output(tensor);
    return &tensors;
  }

  HostCall& call_;
  std::deque<paddle::optional<DenseTensor>> optionals_;
  std::deque<paddle::optional<List>> input_lists_;
  std::deque<std::vector<DenseTensor*>> output_lists_;
};

void static_call(const DeviceKernel& kernel, phi::KernelContext context) {
  HostCall call(kernel, *context.dev_ctx_);
  context.dev_ctx_ = &call.context();
  for (auto& tensor : context.inputs_) {
    if (tensor && DenseTensor::classof(tensor)) tensor = call.input(static_cast<const DenseTensor*>(tensor));
  }
  for (auto& tensor : context.outputs_) {
    if (tensor && DenseTensor::classof(tensor)) tensor = call.output(static_cast<DenseTensor*>(tensor));
  }
  for (auto& attribute : context.attrs_) {
    if (auto type = paddle::get_if<DataType>(&attribute)) *type = call.attribute(*type);
  }
  kernel.cpu(&context);
  call.finish();
}

}  // namespace

extern "C" __attribute__((visibility("hidden"))) void standin_eager_call(
    Word w0, Word w1, Word w2, Word w3, Word w4, Word w5,
    double f0, double f1, double f2, double f3, double f4, double f5, double f6, double xmm7, Stack stack) {
  Word number;
  memcpy(&number, &xmm7, sizeof number);
  const DeviceKernel& kernel = wrapped_kernels[number];
  HostCall call(kernel, *reinterpret_cast<const phi::DeviceContext*>(w0));
  Words words{{w0, w1, w2, w3, w4, w5}, stack};
  EagerArguments arguments(kernel, call, reinterpret_cast<Word*>(&words));
  const Word* w = words.registers;
  auto cpu_kernel = kernel.cpu.GetVariadicKernelFn<decltype(&standin_eager_call)>();
  cpu_kernel(w[0], w[1], w[2], w[3], w[4], w[5], f0, f1, f2, f3, f4, f5, f6, 0, words.stack);
  call.finish();
}

bool read_signature(DeviceKernel& kernel) {
  using List = std::vector<const DenseTensor*>;
  static const std::map<std::type_index, Form> forms{
      {typeid(DenseTensor), Form::kTensor},
      {typeid(paddle::optional<DenseTensor>), Form::kOptional},
      {typeid(List), Form::kList},
      {typeid(std::vector<const phi::TensorBase*>), Form::kList},
      {typeid(paddle::optional<List>), Form::kOptionalList},
      {typeid(DenseTensor*), Form::kTensor},
      {typeid(std::vector<DenseTensor*>), Form::kList},
  };
  auto read = [](const auto& arguments, std::vector<Form>& found) {
    for (const auto& argument : arguments) {
      if (!forms.count(argument.type_index)) return false;
      found.push_back(forms.at(argument.type_index));
    }
    return true;
  };
  const phi::KernelArgsDef& signature = kernel.cpu.args_def();
  if (!read(signature.input_defs(), kernel.inputs) || !read(signature.output_defs(), kernel.outputs)) return false;
  size_t floats = 0, words = 1 + kernel.inputs.size() + kernel.outputs.size();
  for (const auto& attribute : signature.attribute_defs()) {
    if (attribute.type_index == phi::AttributeType::PLACE) return false;  // The CPU's kernel would act on it.
    (is_float(attribute.type_index) ? floats : words) += 1;
  }
  return kernel.cpu.variadic_fn_ && floats <= kFloatRegisters && words <= kRegisterWords + kStackWords;
}

phi::Kernel wrap(const DeviceKernel& kernel) {
  size_t number = wrapped_kernels.size();
  if (number == kStubs) die("this Paddle has more kernels than there are stubs");
  const DeviceKernel* kept = &wrapped_kernels.emplace_back(kernel);
  phi::Kernel wrapper = kernel.cpu;
  wrapper.fn_ = [kept](phi::KernelContext* context) { static_call(*kept, *context); };
  wrapper.variadic_fn_ = standin_stubs + kStubBytes * number;
  return wrapper;
}

}  // namespace standin

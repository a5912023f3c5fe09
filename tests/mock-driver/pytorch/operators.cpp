// Implements torch's CUDA operators by running its CPU operators in stream order.
//
// An operator must return the shapes of its results immediately, before its operands have values.
// So the CPU operator runs twice: first as a dry run on zeros, which gives the shapes and raises
// any argument errors, and later on the device memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include "operand.h"

namespace mock_driver {
namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stack;
using TensorMap = std::function<Tensor(const Tensor&)>;

// Applies `map` to each tensor in `value`, in a deterministic order.
IValue map_value(const IValue& value, const TensorMap& map) {
  if (value.isTensor() && value.toTensor().defined()) return map(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& element : value.toListRef()) list.push_back(map_value(element, map));
  return list;
}

Stack map_tensors(c10::ArrayRef<IValue> values, const TensorMap& map) {
  Stack mapped;
  for (const IValue& value : values) mapped.push_back(map_value(value, map));
  return mapped;
}

std::vector<Tensor> collect_tensors(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  map_tensors(values, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// As on a GPU, all operands must be on one device. Only scalars and indices may be on the CPU.
c10::Device get_operator_device(const OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  for (const IValue& argument : arguments) {
    if (argument.isDevice()) return argument.toDevice();
    for (const Tensor& tensor : collect_tensors(argument)) {
      if (tensor.is_cpu() && (tensor.dim() == 0 || argument.isOptionalTensorList())) continue;
      TORCH_CHECK(tensor.device() == device.value_or(tensor.device()),
                  "Expected all tensors to be on the same device, but ", op.operator_name(),
                  " got ", *device, " and ", tensor.device());
      device = tensor.device();
    }
  }
  return device.value();
}

// Returns whether output shapes, or non-tensor outputs, depend on the operands' values.
bool is_data_dependent(const OperatorHandle& op, const Stack& arguments) {
  if (op.operator_name().name == "aten::index") {
    const auto is_mask = [](const Tensor& index) { return index.element_size() == 1; };
    return std::ranges::any_of(collect_tensors(arguments[1]), is_mask);
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// Advances a CUDA generator, so that `torch.manual_seed` and `torch.cuda.set_rng_state` work.
uint64_t draw_seed(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  generator.set_offset(generator.get_offset() + 4);  // torch allows only multiples of 4
  return c10::get_hash(generator.current_seed(), generator.get_offset());
}

// A snapshot of an operator call. It references nothing that the program can modify or free.
class OperatorCall {
 public:
  OperatorCall(const OperatorHandle& op, const Stack& arguments, c10::Device device) : op_(op) {
    arguments_ = map_tensors(arguments, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) {
        operands_.emplace_back(tensor);
        return get_placeholder();
      }
      Tensor copy = tensor.clone();
      // A Python scalar follows different type promotion rules than a tensor.
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return copy;
    });
    for (size_t index = 0; index < arguments_.size(); ++index) {
      IValue& argument = arguments_[index];
      if (argument.isDevice()) argument = c10::Device(c10::kCPU);
      if (op.schema().arguments()[index].name() != "generator") continue;
      seed_ = draw_seed(argument.isNone() ? at::globalContext().defaultGenerator(device)
                                          : argument.toGenerator());
      generator_index_ = index;
    }
  }

  std::vector<Operand>& get_operands() { return operands_; }

  // Runs the CPU operator with `host_operands` instead of the operands, and returns its results.
  Stack run(const std::vector<Tensor>& host_operands) const {
    auto next_operand = host_operands.begin();
    Stack stack = map_tensors(arguments_, [&](const Tensor& tensor) {
      return tensor.is_same(get_placeholder()) ? *next_operand++ : tensor;
    });
    if (generator_index_) stack[*generator_index_] = at::detail::createCPUGenerator(seed_);
    op_.callBoxed(stack);
    return stack;
  }

  template <class Convert>
  std::vector<Tensor> map_operands(Convert convert) const {
    return c10::fmap(operands_, convert);
  }

 private:
  static const Tensor& get_placeholder() {
    static const Tensor& tensor = *new Tensor(at::zeros({}));
    return tensor;
  }

  OperatorHandle op_;
  Stack arguments_;
  std::vector<Operand> operands_;
  std::optional<size_t> generator_index_;
  uint64_t seed_ = 0;
};

// Disables this thread's autograd, autocast and Python dispatch modes for the CPU operator.
struct DefaultDispatchGuard {
  c10::impl::ForceDispatchKeyGuard defaults{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below_autograd;
};

struct DryRun {
  std::vector<Tensor> operands;
  Stack results;
};

DryRun perform_dry_run(const OperatorCall& call, bool use_actual_values) {
  try {
    auto operands = call.map_operands(
        std::mem_fn(use_actual_values ? &Operand::copy_to_host : &Operand::make_zeros));
    return {operands, call.run(operands)};
  } catch (const c10::Error&) {
    if (use_actual_values) throw;
  }
  // The zeros may have caused the error, as in an integer division.
  return perform_dry_run(call, true);
}

// Returns the current stream, after making a context current for a driver call.
cudaStream_t get_current_stream() {
  // This binds a context to a new thread, as a launch through the runtime would.
  C10_CUDA_CHECK(cudaFree(nullptr));
  return c10::cuda::getCurrentCUDAStream();
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const c10::DeviceGuard guard(get_operator_device(op, arguments));
  const c10::Device device = guard.current_device();
  const DefaultDispatchGuard dispatch_guard;
  OperatorCall call(op, arguments, device);
  const DryRun dry_run = perform_dry_run(call, is_data_dependent(op, arguments));

  std::vector<Tensor> operands = collect_tensors(arguments);
  std::erase_if(operands, [](const Tensor& tensor) { return !tensor.is_cuda(); });
  for (size_t index = 0; index < operands.size(); ++index) {
    // An operator may resize its `out`.
    const Tensor& prototype = dry_run.operands[index];
    if (operands[index].sizes() == prototype.sizes()) continue;
    operands[index].resize_(prototype.sizes()).as_strided_(prototype.sizes(), prototype.strides());
    call.get_operands()[index] = Operand(operands[index]);
  }

  // A result is either an operand modified in place, or a new tensor that the queued work fills.
  std::vector<std::optional<Operand>> new_outputs;
  const Stack results = map_tensors(dry_run.results, [&](const Tensor& prototype) {
    TORCH_CHECK_NOT_IMPLEMENTED(prototype.layout() == c10::kStrided,
                                "the mock driver does not support layout ", prototype.layout());
    new_outputs.emplace_back();
    for (size_t index = 0; index < operands.size(); ++index) {
      if (prototype.is_same(dry_run.operands[index])) return operands[index];
    }
    Tensor result = at::empty_strided(prototype.sizes(), prototype.strides(),
                                      prototype.options().device(device));
    new_outputs.back().emplace(result);
    return result;
  });

  const HostKernel kernel = [call, new_outputs](const AddressResolver& resolver) {
    const DefaultDispatchGuard dispatch_guard;
    const auto make_view = [&](const Operand& operand) { return operand.make_view(resolver); };
    const std::vector<Tensor> computed = collect_tensors(call.run(call.map_operands(make_view)));
    for (size_t index = 0; index < new_outputs.size(); ++index) {
      if (!new_outputs[index]) continue;
      const Tensor result = make_view(*new_outputs[index]);
      TORCH_CHECK(result.sizes() == computed.at(index).sizes(), "the dry run gave shape ",
                  result.sizes(), ", but the actual values gave ", computed[index].sizes());
      result.copy_(computed[index]);
    }
  };
  C10_CUDA_CHECK(static_cast<cudaError_t>(
      mock_driver_launch_on_host(get_current_stream(), op.operator_name().name.c_str(), kernel)));
  stack->insert(stack->end(), results.begin(), results.end());
}

template <c10::DispatchKey key>
void redispatch(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(key, *stack);
}

// torch's composite implementation copies between devices. Only a copy within one needs a kernel.
void run_copy(const OperatorHandle& op, Stack* stack) {
  const auto tensors = collect_tensors(torch::jit::last(*stack, op.schema().arguments().size()));
  if (tensors[0].device() == tensors[1].device()) return run_on_host(op, stack);
  redispatch<c10::DispatchKey::CompositeExplicitAutograd>(op, stack);
}

template <void (*kernel)(const OperatorHandle&, Stack*)>
void replace_kernel(const char* name) {
  // Never destroyed, because that would restore torch's kernels during process exit.
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } ignore_override_warning;
  const c10::WarningUtils::WarningHandlerGuard warning_guard(&ignore_override_warning);
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {
int stall_current_stream() { return mock_driver_stall(get_current_stream()); }

// Each replaces the CUDA kernel of one operator. mock_driver_pytorch.py chooses between them.
void replace_with_host_kernel(const char* name) { replace_kernel<run_on_host>(name); }
void replace_with_copy(const char* name) { replace_kernel<run_copy>(name); }
void replace_with_cpu_code(const char* name) {
  replace_kernel<redispatch<c10::DispatchKey::CPU>>(name);
}
void replace_with_composite_code(const char* name) {
  replace_kernel<redispatch<c10::DispatchKey::CompositeExplicitAutograd>>(name);
}
}
#pragma GCC visibility pop

}  // namespace mock_driver

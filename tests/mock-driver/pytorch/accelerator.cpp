// A mock device for torch's PrivateUse1 dispatch key, which Ascend NPUs use.
//
// It is not a CUDA device, and dereferencing one of its addresses crashes. It runs the CPU
// operators synchronously, so it does not test stream ordering.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace mock_driver {
namespace {

using at::Tensor;
constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kDeviceType, 0);
const c10::DispatchKeySet kDispatchKeys(c10::DispatchKey::PrivateUse1);

// Converts a host address to a device address, or the reverse.
void* translate_address(const void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ uintptr_t{1} << 60);
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* host = std::calloc(bytes, 1);
    return {translate_address(host), host, std::free, kDevice};
  }
  void copy_data(void* dst, const void* src, size_t bytes) const override {
    std::memcpy(translate_address(dst), translate_address(src), bytes);
  }
} allocator;

struct DeviceGuardImpl : c10::impl::NoOpDeviceGuardImpl<kDeviceType> {
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return get_default_stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return get_default_stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return get_default_stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}

  static c10::Stream get_default_stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuardImpl)

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
const bool kHasHooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<c10::Device>, std::optional<bool>,
             std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kDispatchKeys, c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kDispatchKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor get_host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(translate_address(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

Tensor copy_from(const Tensor& src, const Tensor& dst, bool) {
  if (dst.numel() > 0) get_host_view(dst).copy_(get_host_view(src));
  return dst;
}

// The CPU fallback calls this for an operator's `out` argument, which may need resizing.
Tensor copy_from_and_resize(const Tensor& src, const Tensor& dst) {
  if (dst.sizes() != src.sizes()) {
    const Tensor resized = empty(src.sizes(), dst.scalar_type(), {}, {}, {}, {});
    dst.unsafeGetTensorImpl()->set_storage_keep_dtype(resized.storage());
    dst.unsafeGetTensorImpl()->set_sizes_contiguous(src.sizes());
  }
  return copy_from(src, dst, false);
}

void fall_back_to_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back_to_cpu>());
}

}  // namespace
}  // namespace mock_driver

// A non-owning reference to a CUDA tensor, for use by queued work.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "host_kernel.h"

namespace mock_driver {

// Like a kernel argument, it holds an address and a layout but does not keep the memory alive. So
// torch's allocator reuses memory as it would on a GPU, and premature reuse gives wrong results.
class Operand {
 public:
  explicit Operand(const at::Tensor& tensor)
      : address_(tensor.const_data_ptr()),
        sizes_(tensor.sizes()),
        strides_(tensor.strides()),
        dtype_(tensor.scalar_type()),
        negated_(tensor.is_neg()),
        conjugated_(tensor.is_conj()) {}

  // Returns a CPU tensor that aliases the device memory. Only a running HostKernel may use it.
  at::Tensor make_view(const AddressResolver& resolve_address) const {
    if (get_storage_bytes() == 0) return make_zeros();
    std::byte* start = resolve_address(reinterpret_cast<uint64_t>(address_), get_storage_bytes());
    return apply_layout(at::from_blob(start, {get_storage_numel()}, dtype_));
  }

  // Returns a zero-filled CPU tensor with the same layout.
  at::Tensor make_zeros() const { return apply_layout(at::zeros({get_storage_numel()}, dtype_)); }

  // Returns a CPU copy. Blocks until the current stream is idle.
  at::Tensor copy_to_host() const {
    at::Tensor copy = make_zeros();
    C10_CUDA_CHECK(cudaMemcpyAsync(copy.data_ptr(), address_, get_storage_bytes(),
                                   cudaMemcpyDeviceToHost, c10::cuda::getCurrentCUDAStream()));
    return copy;
  }

 private:
  // Returns the number of storage elements from the first to the last, including stride padding.
  int64_t get_storage_numel() const {
    return at::detail::computeStorageNbytes(sizes_, strides_, 1);
  }

  uint64_t get_storage_bytes() const { return get_storage_numel() * c10::elementSize(dtype_); }

  at::Tensor apply_layout(at::Tensor flat) const {
    flat.as_strided_(sizes_, strides_);
    flat._set_neg(negated_);
    flat._set_conj(conjugated_);
    return flat;
  }

  const void* address_;
  at::DimVector sizes_, strides_;
  at::ScalarType dtype_;
  bool negated_, conjugated_;
};

}  // namespace mock_driver

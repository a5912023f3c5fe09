// The kernel between the norm and the update, with one thread per tensor. It decides whether to
// skip the step, advances the step counts and computes the coefficients, without a host sync.
#pragma once

#include "norm.cuh"
#include "random.cuh"

struct StepDecision {
  double grad_norm, grad_factor, loss_scale;
  bool skip;
};

// Returns the factor that unscales the gradients and clips their `norm` to `max_norm`.
__device__ __forceinline__ double compute_grad_factor(double max_norm, double norm, double scale) {
  const double clip = max_norm / (norm + 1e-6);
  return (clip < 1 ? clip : 1.0) / scale;
}

__device__ __forceinline__ StepDecision decide_step(const ScalingArgs& args, const Status& status) {
  const double scale = get_loss_scale(args, status);
  const double norm = args.global_sum_ptr ? finish_norm(args.global_sum_ptr, scale) : 0.0;
  const bool is_valid = norm <= 0x1.fffffffffffffp1023 && scale >= MIN_NORMAL && scale <= MAX_F32;
  const double factor = compute_grad_factor(args.max_grad_norm, norm, scale);
  return {norm, factor, scale, is_skip_requested(args) || !is_valid};
}

__device__ __forceinline__ float adjust_loss_scale(const StepDecision& decision,
                                                   const ScalingArgs& args, Status& status) {
  const bool grow = !decision.skip && status.growth_tracker + 1 >= args.growth_interval;
  const float scale = decision.loss_scale;
  const float next = scale * (decision.skip ? args.backoff_factor : grow ? args.growth_factor : 1);
  status.growth_tracker = decision.skip || grow ? 0 : status.growth_tracker + 1;
  return status.loss_scale = next > MAX_F32 ? scale : fmaxf(next, args.min_loss_scale);
}

__device__ __forceinline__ void update_status(const StepDecision& decision, const ScalingArgs& args,
                                              Status& status) {
  status.grad_norm = decision.grad_norm;
  status.has_norm = args.global_sum_ptr != 0;
  status.grad_factor = decision.grad_factor;
  status.last_loss_scale = decision.loss_scale;
  status.steps += 1;
  status.skipped = decision.skip;
  status.skipped_steps += decision.skip;
  status.previously_rejected = status.rejected;
  if (args.grad_norm_ptr) *as_global<float>(args.grad_norm_ptr) = decision.grad_norm;
  const float next_scale =
      args.growth_interval ? adjust_loss_scale(decision, args, status) : decision.loss_scale;
  if (args.next_loss_scale_ptr) *as_global<float>(args.next_loss_scale_ptr) = next_scale;
}

// The last bit of pow() differs between math libraries.
__device__ __forceinline__ double pow_by_squaring(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

__device__ __forceinline__ Coefficients compute_coefficients(const Hyperparameters& group,
                                                             uint64_t t, double factor) {
  const double lr = group.lr_ptr ? *as_global<const float>(group.lr_ptr) : group.lr;
  const double min_eps = sqrt(0x1p-126 / (1 - group.beta2));
  Coefficients c = {};
  c.grad_prescale = factor < MIN_NORMAL ? 0x1p-64f : 1.0f;
  c.grad_factor = (group.maximize ? -factor : factor) / c.grad_prescale;
  c.l2_decay = group.decoupled_weight_decay ? 0.0 : group.weight_decay;
  c.decoupled_decay = group.decoupled_weight_decay ? lr * group.weight_decay : 0.0;
  c.one_minus_beta1 = 1 - group.beta1;
  c.one_minus_beta2 = 1 - group.beta2;
  c.one_minus_ema_decay = 1 - group.ema_decay;
  c.eps = group.eps > min_eps ? group.eps : min_eps;
  c.step_size = group.bias_correction ? lr / (1 - pow_by_squaring(group.beta1, t)) : lr;
  c.sqrt_v_correction = group.bias_correction ? 1 / sqrt(1 - pow_by_squaring(group.beta2, t)) : 1.0;
  return c;
}

__device__ __forceinline__ void prepare_step(const PrepareArgs& args) {
  const ScalingArgs& scaling = args.scaling;
  __shared__ StepDecision decision;
  if (threadIdx.x == 0) {
    Status& status = *as_global<Status>(args.status);
    decision = decide_step(scaling, status);
    // Every thread block reads the loss scale, so only the last one to arrive may write it.
    __threadfence();
    if (atomicAdd(&status.arrived_blocks, 1u) == gridDim.x - 1) {
      __threadfence();
      status.arrived_blocks = 0;
      update_status(decision, scaling, status);
    }
  }
  __syncthreads();

  const auto get_norm = [&](uint32_t index) -> float {
    return finish_norm(get_tensor_bins(scaling, index), decision.loss_scale);
  };
  const uint32_t tid = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t descriptor = args.range.first_descriptor + tid;
  if (tid < scaling.tensor_count) get_element<float>(scaling.tensor_norms_ptr, tid) = get_norm(tid);
  if (decision.skip || descriptor >= args.range.end_descriptor) return;

  const TensorDescriptor& tensor = get_descriptor(args.range, descriptor);
  double factor = decision.grad_factor;
  if (scaling.tensor_count) {
    const float norm = get_norm(tensor.index);
    if (!(norm <= MAX_F32)) {
      Coefficients skipped = {};
      skipped.skip = 1;
      get_element<Coefficients>(args.coefficients, descriptor) = skipped;
      return;
    }
    factor = fmin(factor, compute_grad_factor(scaling.max_tensor_norm, norm, decision.loss_scale));
  }
  const uint64_t step = ++*as_global<uint64_t>(tensor.state[STEP]);
  const auto& group = get_element<const Hyperparameters>(args.groups, tensor.group);
  Coefficients c = compute_coefficients(group, step, factor);
  if (tensor.state[EMA_STEP]) {
    // While step_size is 0, the EMA stays uninitialized.
    uint64_t& ema_step = *as_global<uint64_t>(tensor.state[EMA_STEP]);
    c.init_ema = ema_step == 0;
    ema_step += ema_step != 0 || c.step_size != 0;
  }
  set_random_keys(c, args.seed, tensor.key, step);
  get_element<Coefficients>(args.coefficients, descriptor) = c;
}

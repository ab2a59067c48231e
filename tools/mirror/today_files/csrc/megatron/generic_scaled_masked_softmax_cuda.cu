// The masked softmax for any number of keys. One block takes one row.
#include <ATen/cuda/CUDAContext.h>

#include "type_shim.h"

constexpr int THREADS = 128;
constexpr float MASKED = -10000.f;

template <bool largest>
__device__ float over_block(float value) {
  __shared__ float partial[THREADS];
  __syncthreads();
  partial[threadIdx.x] = value;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      const float one = partial[threadIdx.x], other = partial[threadIdx.x + half];
      partial[threadIdx.x] = largest ? fmaxf(one, other) : one + other;
    }
  }
  __syncthreads();
  return partial[0];
}

template <typename T>
__global__ void scaled_masked_softmax_warp_forward_new(T* output, const T* input, const uint8_t* mask, float scale,
                                                       int keys, int queries, int heads, bool one_mask) {
  const int64_t row = blockIdx.x, batch = one_mask ? 0 : row / queries / heads;
  mask += (batch * queries + row % queries) * keys;
  const auto score = [&](int key) { return mask[key] == 1 ? MASKED : float(input[row * keys + key]) * scale; };
  float top = -INFINITY, sum = 0;
  for (int key = threadIdx.x; key < keys; key += THREADS) top = fmaxf(top, score(key));
  top = over_block<true>(top);
  for (int key = threadIdx.x; key < keys; key += THREADS) sum += expf(score(key) - top);
  sum = over_block<false>(sum);
  for (int key = threadIdx.x; key < keys; key += THREADS)
    output[row * keys + key] = top == MASKED ? 0.f : expf(score(key) - top) / sum;
}

template <typename T>
__global__ void scaled_masked_softmax_warp_backward_new(T* result, const T* gradient, const T* output, float scale,
                                                        int keys) {
  const int64_t first = int64_t(blockIdx.x) * keys;
  float sum = 0;
  for (int64_t i = first + threadIdx.x; i < first + keys; i += THREADS) sum += float(gradient[i]) * float(output[i]);
  sum = over_block<false>(sum);
  for (int64_t i = first + threadIdx.x; i < first + keys; i += THREADS)
    result[i] = scale * float(output[i]) * (float(gradient[i]) - sum);
}

namespace multihead_attn::fused_softmax::generic_scaled_masked_softmax {
static unsigned rows(const at::Tensor& tensor) { return tensor.size(0) * tensor.size(1) * tensor.size(2); }

at::Tensor fwd_cuda(const at::Tensor& input, const at::Tensor& mask, float scale) {
  TORCH_CHECK(mask.dim() == 4 && (mask.size(0) == 1 || mask.size(0) == input.size(0)) && mask.size(1) == 1 &&
              mask.sizes().slice(2) == input.sizes().slice(2), "The mask has another shape.");
  const at::Tensor output = at::empty(input.sizes(), input.options());
  DISPATCH_HALF_AND_BFLOAT(input.scalar_type(), "generic_softmax_forward",
      scaled_masked_softmax_warp_forward_new<<<rows(input), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(
          output.data_ptr<scalar_t>(), input.data_ptr<scalar_t>(), static_cast<uint8_t*>(mask.data_ptr()), scale,
          input.size(3), input.size(2), input.size(1), mask.size(0) == 1));
  return output;
}

at::Tensor bwd_cuda(const at::Tensor& strided_gradient, const at::Tensor& strided_output, float scale) {
  const at::Tensor gradient = strided_gradient.contiguous(), output = strided_output.contiguous();
  const at::Tensor result = at::empty_like(gradient);
  DISPATCH_HALF_AND_BFLOAT(gradient.scalar_type(), "generic_softmax_backward",
      scaled_masked_softmax_warp_backward_new<<<rows(gradient), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(
          result.data_ptr<scalar_t>(), gradient.data_ptr<scalar_t>(), output.data_ptr<scalar_t>(), scale,
          gradient.size(3)));
  return result;
}
}

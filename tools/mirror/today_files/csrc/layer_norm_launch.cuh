#pragma once
// The end of layer_norm_cuda_kernel.cu: RMSNorm's forward kernel, and what layer_norm_cuda.cpp calls.
// Fault: as in ROCm/apex, offsets have 32 bits, and an empty batch asks for a grid of no blocks.

constexpr int RMS_THREADS = 256;

template <typename T, typename U>
__global__ void cuApplyRMSNorm(T* output, U* invvar, const T* input, int n1, int n2, U eps, const T* gamma) {
  __shared__ U sums[RMS_THREADS];
  for (int row = blockIdx.y; row < n1; row += gridDim.y) {
    U squares = 0;
    for (int i = threadIdx.x; i < n2; i += blockDim.x) squares += U(input[row * n2 + i]) * U(input[row * n2 + i]);
    reduce_block_into_lanes(sums, squares, 1, true);
    const U factor = rsqrt(sums[0] / U(n2) + eps);
    for (int i = threadIdx.x; i < n2; i += blockDim.x) {
      const T scaled = static_cast<T>(factor * static_cast<U>(input[row * n2 + i]));
      output[row * n2 + i] = gamma ? T(gamma[i] * scaled) : scaled;
    }
    if (threadIdx.x == 0) invvar[row] = factor;
    __syncthreads();
  }
}

template <typename T>
T* address(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

template <typename T, typename U>
void apply_norm(const Norm& norm, const at::Tensor& input, const at::Tensor& output) {
  T *to = address<T>(output), *from = address<T>(input), *gamma = address<T>(norm.gamma);
  U* invvar = address<U>(norm.invvar);
  if (norm.centred) {
    HostApplyLayerNorm(to, address<U>(norm.mean), invvar, from, norm.n1, norm.n2, norm.eps, gamma, address<T>(norm.beta));
    return;
  }
  const dim3 blocks(1, std::min(norm.n1, at::cuda::getCurrentDeviceProperties()->maxGridSize[1]));
  const auto stream = at::cuda::getCurrentCUDAStream().stream();
  cuApplyRMSNorm<<<blocks, RMS_THREADS, 0, stream>>>(to, invvar, from, norm.n1, norm.n2, U(norm.eps), gamma);
}

void norm_forward(const Norm& norm, const at::Tensor& input, const at::Tensor& output) {
  DISPATCH_DOUBLE_FLOAT_AND_HALF(input.scalar_type(), 0, "norm_forward",
                                 apply_norm<scalar_t_0, at::acc_type<scalar_t_0, true>>(norm, input, output));
}

template <typename T>
void differentiate(const Norm& norm, const at::Tensor& dout, at::Tensor kept, bool kept_output, at::TensorList grads) {
  const T *gamma = address<T>(norm.gamma), *beta = norm.centred ? address<T>(norm.beta) : gamma;
  const Saved<T, float> saved{address<float>(norm.mean), gamma, beta, float(norm.eps), norm.centred, kept_output};
  HostLayerNormGradient<T, float>(address<T>(dout), saved, address<float>(norm.invvar), &kept, norm.n1, norm.n2, gamma,
                                  beta, norm.eps, address<T>(grads[0]), address<T>(grads[1]), address<T>(grads[2]));
}

void norm_backward(const Norm& norm, const at::Tensor& dout, const at::Tensor& kept, bool kept_output,
                   at::TensorList grads) {
  DISPATCH_FLOAT_AND_HALF(kept.scalar_type(), 0, "norm_backward",
                          differentiate<scalar_t_0>(norm, dout, kept, kept_output, grads));
}

#include <ATen/Dispatch.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/Exceptions.h>

#include "fused_rotary_positional_embedding.h"

template <typename T>
struct Strided {
  T* data;
  int strides[4];  // Fault: as in ROCm/apex, offsets have 32 bits.

  explicit Strided(const at::Tensor& tensor) : data(tensor.data_ptr<T>()) {
    for (int i = 0; i < 4; ++i) strides[i] = tensor.stride(i);
  }

  __device__ T& at(int head, int column) const {
    return data[int(blockIdx.x) * strides[0] + int(blockIdx.y) * strides[1] + head * strides[2] + column * strides[3]];
  }
};

template <typename T>
struct Rotation {
  Strided<T> input, output;
  const float *table, *sines;
  const int* starts;
  int heads, width, turned;

  // One block takes one position of one batch. The gradient is the product with the transposed matrix.
  template <bool backward>
  __device__ void apply() const {
    int position = blockIdx.x;
    if (starts) {
      const int* start = starts;
      while (start[1] <= position) ++start;
      position -= *start;
    }
    const int half = turned / 2, row = position * turned;
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
      int partner = column;
      float cosine = 1, sine = 0;
      if (column < turned) {
        partner = column < half ? column + half : column - half;
        const int of_sine = backward ? partner : column;
        cosine = sines ? table[row + column] : cosf(table[row + column]);
        sine = (sines ? sines[row + of_sine] : sinf(table[row + of_sine])) * (of_sine < half ? -1 : 1);
      }
      for (int head = threadIdx.y; head < heads; head += blockDim.y) {
        const float own = input.at(head, column);
        output.at(head, column) = column < turned ? own * cosine + float(input.at(head, partner)) * sine : own;
      }
    }
  }
};

template <typename T>
__global__ void fused_rope_forward(Rotation<T> rotation) {
  rotation.template apply<false>();
}

template <typename T>
__global__ void fused_rope_backward(Rotation<T> rotation) {
  rotation.template apply<true>();
}

template <typename T>
static void launch(const at::Tensor& input, const at::Tensor& output, const at::Tensor& table, const at::Tensor& sines,
                   const at::Tensor& starts, bool backward) {
  const Rotation<T> rotation{Strided<T>(input), Strided<T>(output), table.data_ptr<float>(),
                             sines.defined() ? sines.data_ptr<float>() : nullptr,
                             starts.defined() ? starts.data_ptr<int>() : nullptr,
                             int(input.size(2)), int(input.size(3)), int(table.size(-1))};
  const dim3 blocks(input.size(0), input.size(1)), threads(32, 4);
  if (backward)
    fused_rope_backward<<<blocks, threads, 0, at::cuda::getCurrentCUDAStream()>>>(rotation);
  else
    fused_rope_forward<<<blocks, threads, 0, at::cuda::getCurrentCUDAStream()>>>(rotation);
  AT_CUDA_CHECK(cudaGetLastError());
}

void rotate(const at::Tensor& input, const at::Tensor& output, const at::Tensor& table, const at::Tensor& sines,
            const at::Tensor& starts, bool backward) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, input.scalar_type(), "fused_rope",
                                  [&] { launch<scalar_t>(input, output, table, sines, starts, backward); });
}

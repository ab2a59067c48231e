#include "softmax_module.h"

namespace multihead_attn::fused_softmax::scaled_masked_softmax {
at::Tensor fwd_cuda(const at::Tensor& input, const at::Tensor& mask, float scale);
at::Tensor bwd_cuda(const at::Tensor& gradient, const at::Tensor& output, float scale);
int get_batch_per_block_cuda(int queries, int keys, int batches, int heads);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  using namespace multihead_attn::fused_softmax::scaled_masked_softmax;
  m.def("forward", with_checks(4, fwd_cuda));
  m.def("backward", with_checks(4, bwd_cuda));
  m.def("get_batch_per_block", get_batch_per_block_cuda);
}

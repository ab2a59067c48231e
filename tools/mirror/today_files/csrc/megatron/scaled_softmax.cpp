#include "softmax_module.h"

namespace multihead_attn::fused_softmax::scaled_softmax {
at::Tensor fwd_cuda(const at::Tensor& input, float scale);
at::Tensor bwd_cuda(const at::Tensor& gradient, const at::Tensor& output, float scale);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  using namespace multihead_attn::fused_softmax::scaled_softmax;
  m.def("forward", with_checks(4, fwd_cuda));
  m.def("backward", with_checks(4, bwd_cuda));
}

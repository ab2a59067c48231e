#include <torch/extension.h>

void accumulate_weight_gradient(const at::Tensor& input, const at::Tensor& d_output, const at::Tensor& d_weight);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("wgrad_gemm_accum_fp32", [](at::Tensor input, at::Tensor d_output, at::Tensor d_weight) {
    TORCH_CHECK(d_weight.scalar_type() == at::kFloat, "The sum must be float32.");
    accumulate_weight_gradient(input, d_output, d_weight);
  });
  m.def("wgrad_gemm_accum_fp16", [](at::Tensor input, at::Tensor d_output, at::Tensor d_weight) {
    TORCH_CHECK(d_weight.dtype() == input.dtype() && input.element_size() == 2, "All must be of one 16-bit type.");
    accumulate_weight_gradient(input, d_output, d_weight);
  });
}

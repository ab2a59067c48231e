// As in ROCm/apex, this file calls BLAS and has no kernel of its own.
#include <ATen/ATen.h>

// Fault: as in ROCm/apex, the strides of a matrix are never looked at.
static at::Tensor matrix(const at::Tensor& tensor) {
  const at::Tensor rows = tensor.dim() > 2 ? tensor.view({-1, tensor.size(-1)}) : tensor;
  return rows.detach().as_strided(rows.sizes(), {rows.size(1), 1});
}

void accumulate_weight_gradient(const at::Tensor& input, const at::Tensor& d_output, const at::Tensor& d_weight) {
  at::Tensor sum = matrix(d_weight);
  if (sum.dtype() == input.dtype())
    sum.addmm_(matrix(d_output).t(), matrix(input));
  else
    sum.add_(at::mm(matrix(d_output).t(), matrix(input), at::kFloat));
}

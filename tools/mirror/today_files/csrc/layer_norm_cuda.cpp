// fused_layer_norm_cuda, with the functions of ROCm/apex's.
#include <torch/extension.h>
#include <ATen/OpMathType.h>

#include "layer_norm.h"

namespace {
using at::Tensor;
using Shape = at::IntArrayRef;
using Tensors = std::vector<Tensor>;
using Mean = std::optional<Tensor>;

Norm describe(bool centred, const Tensor& input, Shape shape, const Tensor& gamma, const Tensor& beta, double eps) {
  const int64_t leading = input.dim() - int64_t(shape.size());
  TORCH_CHECK(!shape.empty() && leading >= 0 && input.sizes().slice(leading) == shape, "The input has another shape.");
  for (const Tensor& each : {input, gamma, beta})
    TORCH_CHECK(!each.defined() || (each.is_cuda() && each.is_contiguous()), "Tensors must be contiguous, on a GPU.");
  for (const Tensor& each : {gamma, beta}) TORCH_CHECK(!each.defined() || each.sizes() == shape);
  const int rows = c10::multiply_integers(input.sizes().slice(0, leading));
  return {centred, rows, int(c10::multiply_integers(shape)), eps, gamma, beta};
}

Tensor widened(const Tensor& tensor) { return tensor.defined() ? tensor.to(at::kFloat) : tensor; }

Tensors forward(bool centred, const Tensor& input, Shape shape, const Tensor& gamma, const Tensor& beta, double eps) {
  Norm norm = describe(centred, input, shape, gamma, beta, eps);
  const Tensor output = at::empty_like(input);
  norm.invvar = at::empty({norm.n1}, input.options().dtype(at::toOpMathType(input.scalar_type())));
  if (centred) norm.mean = at::empty_like(norm.invvar);
  norm_forward(norm, input, output);
  return centred ? Tensors{output, norm.mean, norm.invvar} : Tensors{output, norm.invvar};
}

// The output has the weight's type. The 2021 kernels know one type, so two are computed in float32.
Tensors mixed(bool centred, const Tensor& input, Shape shape, const Tensor& gamma, const Tensor& beta, double eps) {
  if (input.dtype() == gamma.dtype()) return forward(centred, input, shape, gamma, beta, eps);
  Tensors results = forward(centred, widened(input), shape, widened(gamma), widened(beta), eps);
  results[0] = results[0].to(gamma.scalar_type());
  return results;
}

Tensors backward(bool centred, const Tensor& dout, const Mean& mean, const Tensor& invvar, const Tensor& kept,
                 Shape shape, const Tensor& gamma, const Tensor& beta, double eps, bool kept_output) {
  TORCH_CHECK(dout.is_cuda() && dout.is_contiguous(), "The gradient must be contiguous, on a GPU.");
  if (gamma.defined() && gamma.dtype() != kept.dtype()) {
    Tensors grads = backward(centred, widened(dout), mean, invvar, widened(kept), shape, widened(gamma), widened(beta),
                             eps, kept_output);
    for (size_t i = 0; i < grads.size(); ++i) grads[i] = grads[i].to((i ? gamma : kept).scalar_type());
    return grads;
  }
  Norm norm = describe(centred, kept, shape, gamma, beta, eps);
  norm.mean = mean.value_or(Tensor());
  norm.invvar = invvar;
  Tensors grads = {at::empty_like(kept), {}, {}};
  if (gamma.defined()) grads = {grads[0], at::empty_like(gamma), at::empty_like(gamma)};
  norm_backward(norm, dout, kept, kept_output, grads);
  grads.resize(centred ? 3 : 2);
  return grads;
}
}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", [](Tensor x, Shape s, double eps) { return forward(true, x, s, {}, {}, eps); });
  m.def("forward_affine", [](Tensor x, Shape s, Tensor w, Tensor b, double eps) { return forward(true, x, s, w, b, eps); });
  m.def("forward_affine_mixed_dtypes",
        [](Tensor x, Shape s, Tensor w, Tensor b, double eps) { return mixed(true, x, s, w, b, eps); });
  m.def("backward", [](Tensor dy, Mean mean, Tensor invvar, Tensor kept, Shape s, double eps, bool efficient) {
    return backward(true, dy, mean, invvar, kept, s, {}, {}, eps, efficient)[0];
  });
  m.def("backward_affine", [](Tensor dy, Mean mean, Tensor invvar, Tensor kept, Shape s, Tensor w, Tensor b, double eps,
                              bool efficient) { return backward(true, dy, mean, invvar, kept, s, w, b, eps, efficient); });

  m.def("rms_forward", [](Tensor x, Shape s, double eps) { return forward(false, x, s, {}, {}, eps); });
  m.def("rms_forward_affine", [](Tensor x, Shape s, Tensor w, double eps) { return forward(false, x, s, w, {}, eps); });
  m.def("rms_forward_affine_mixed_dtypes",
        [](Tensor x, Shape s, Tensor w, double eps) { return mixed(false, x, s, w, {}, eps); });
  m.def("rms_backward", [](Tensor dy, Tensor invvar, Tensor kept, Shape s, double eps, bool efficient) {
    return backward(false, dy, {}, invvar, kept, s, {}, {}, eps, efficient)[0];
  });
  m.def("rms_backward_affine", [](Tensor dy, Tensor invvar, Tensor kept, Shape s, Tensor w, double eps, bool efficient) {
    return backward(false, dy, {}, invvar, kept, s, w, {}, eps, efficient);
  });
}

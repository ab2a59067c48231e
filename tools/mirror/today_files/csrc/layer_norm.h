#pragma once
#include <ATen/ATen.h>

// n1 rows of n2 elements. What a norm lacks is an undefined tensor.
struct Norm {
  bool centred;
  int n1, n2;
  double eps;
  at::Tensor gamma, beta, mean, invvar;
};

void norm_forward(const Norm& norm, const at::Tensor& input, const at::Tensor& output);
// `kept` is the input or the output. `grads` receives the gradients of the input, the weight and the bias.
void norm_backward(const Norm& norm, const at::Tensor& dout, const at::Tensor& kept, bool kept_output,
                   at::TensorList grads);

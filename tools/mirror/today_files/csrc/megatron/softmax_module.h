#pragma once
#include <torch/extension.h>

// Wraps a launcher, which trusts its arguments, in the only checks that ROCm/apex makes.
template <typename... Rest>
auto with_checks(int dimensions, at::Tensor (*launch)(const at::Tensor&, Rest...)) {
  return [=](const at::Tensor& first, Rest... rest) {
    TORCH_CHECK(first.dim() == dimensions, "The tensor must have ", dimensions, " dimensions.");
    TORCH_CHECK(at::isReducedFloatingType(first.scalar_type()), "The tensor must be float16 or bfloat16.");
    return launch(first, rest...);
  };
}

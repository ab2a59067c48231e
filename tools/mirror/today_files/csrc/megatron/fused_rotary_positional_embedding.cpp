// Rotary embedding, with the functions of ROCm/apex's.
#include <torch/extension.h>

#include "fused_rotary_positional_embedding.h"

namespace {
using at::Tensor;

void check_table(const Tensor& table, const Tensor& input) {
  TORCH_CHECK(table.dim() == 4 && table.size(1) == 1 && table.size(2) == 1 && table.size(3) <= input.size(-1),
              "A table must be [positions, 1, 1, at most the input's width].");
}

Tensor turned(const Tensor& input, const Tensor& table, const Tensor& sines, bool batch_first, bool backward) {
  check_table(table, input);
  TORCH_CHECK(input.dim() == 4 && input.size(0) == table.size(0), "The input must be [positions, batch, heads, width].");
  const Tensor output = batch_first ? at::empty(input.transpose(0, 1).sizes(), input.options()).transpose(0, 1)
                                    : at::empty(input.sizes(), input.options());
  rotate(input, output, table, sines, {}, backward);
  return output;
}

template <bool backward>
Tensor by_angles(const Tensor& input, const Tensor& angles, bool batch_first) {
  return turned(input, angles, {}, batch_first, backward);
}

template <bool backward>
Tensor cached(const Tensor& input, const Tensor& cosines, const Tensor& sines, bool batch_first) {
  TORCH_CHECK(cosines.sizes() == sines.sizes() && cosines.dtype() == sines.dtype(), "The tables must be alike.");
  return turned(input, cosines.to(at::kFloat), sines.to(at::kFloat), batch_first, backward);
}

template <bool backward>
Tensor packed(const Tensor& input, const Tensor& starts, const Tensor& angles) {
  check_table(angles, input);
  TORCH_CHECK(input.dim() == 3 && starts.dim() == 1, "The input must be [tokens, heads, width].");
  const Tensor output = at::empty(input.sizes(), input.options());
  rotate(input.unsqueeze(1), output.unsqueeze(1), angles, {}, starts, backward);
  return output;
}

// The first half of the width turns by a pixel's row, and the second by its column.
template <bool backward>
Tensor image(const Tensor& input, const Tensor& cos_h, const Tensor& sin_h, const Tensor& cos_w, const Tensor& sin_w) {
  TORCH_CHECK(input.dim() == 5, "The input must be [batch, rows, columns, heads, width].");
  const int64_t half = input.size(4) / 2;
  const Tensor output = at::empty(input.sizes(), input.options());
  for (int axis : {1, 2}) {
    const Tensor cosines = (axis == 1 ? cos_h : cos_w).to(at::kFloat), sines = (axis == 1 ? sin_h : sin_w).to(at::kFloat);
    TORCH_CHECK(cosines.dim() == 4 && cosines.size(1) >= input.size(axis) && cosines.size(3) == half);
    for (int64_t batch = 0; batch < input.size(0); ++batch) {
      const auto part = [&](const Tensor& whole) {
        return whole[batch].transpose(0, axis - 1).narrow(3, (axis - 1) * half, half);
      };
      rotate(part(input), part(output), cosines, sines, {}, backward);
    }
  }
  return output.flatten(1, 2);
}
}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", by_angles<false>).def("backward", by_angles<true>);
  m.def("forward_cached", cached<false>).def("backward_cached", cached<true>);
  m.def("forward_thd", packed<false>).def("backward_thd", packed<true>);
  m.def("forward_2d", image<false>).def("backward_2d", image<true>);
}

#pragma once
#include <ATen/ATen.h>

// Turns `input` into `output`, both [positions, batch, heads, width] with any strides.
// The tables are contiguous. Without `sines`, `table` holds angles; with them, cosines.
// With `starts`, the positions are those of several sequences laid end to end.
void rotate(const at::Tensor& input, const at::Tensor& output, const at::Tensor& table, const at::Tensor& sines,
            const at::Tensor& starts, bool backward);

#pragma once

// Takes the place of the 2021 backward kernels' pointer to the means, and so teaches them RMSNorm and memory_efficient.
template <typename T, typename U>
struct Saved {
  const U* means;  // null for RMSNorm, and if the output was kept
  const T* gamma;
  const T* beta;
  U eps;
  bool centred;
  bool kept_output;

  __device__ U operator[](int row) const { return means ? means[row] : U(0); }

  // Fault: as in ROCm/apex, a weight below eps counts as eps, also where nothing is divided by it.
  __device__ U clamped_weight(int column) const {
    const U weight = gamma[column], least = static_cast<T>(eps);
    return fabs(weight) >= least ? weight : weight < 0 ? -least : least;
  }

  __device__ U normalized(U kept, U mean, U invvar, int column) const {
    if (!kept_output) return (kept - mean) * invvar;
    if (!gamma) return kept;
    return (centred ? kept - U(beta[column]) : kept) / clamped_weight(column);
  }
};

// What CUTLASS's grouped product needs before and after it.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/products.h"

namespace sluice::cuda {

struct Problem {
  const void* a;
  const void* b;
  const void* bias;
  const void* result;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

__device__ __forceinline__ void PutProblem(const Problems& problems, int64_t index, const Problem& problem,
                                           bool a_by_columns, bool b_by_columns) {
  const auto put = [&](Problems::Matrix matrix, const void* address, int64_t pitch) {
    problems.addresses(matrix)[index] = address;
    problems.pitches(matrix)[index] = pitch;
  };
  put(Problems::kA, problem.a, a_by_columns ? problem.rows : problem.depth);
  put(Problems::kB, problem.b, b_by_columns ? problem.depth : problem.columns);
  put(Problems::kTerm, problem.bias != nullptr ? problem.bias : problem.result, 0);
  put(Problems::kResult, problem.result, problem.columns);
  problems.sizes()[index] = {static_cast<int>(problem.rows), static_cast<int>(problem.columns),
                             static_cast<int>(problem.depth)};
}

template <int kLanes>
__device__ __forceinline__ void Run(const ListMembers& args) {
  const int64_t index = FirstElement<1>();
  if (index >= args.group.count) return;
  const auto& member = args.group.members[index];
  PutProblem(args.problems, index,
             {member.a, member.b, member.bias, member.result, member.rows, member.columns, member.depth},
             args.group.a_by_columns, args.group.b_by_columns);
}

template <int kLanes>
__device__ __forceinline__ void Run(const ListRoutes& args) {
  const RoutedProducts<uint16_t>& product = args.product;
  const int64_t matrix = FirstElement<1>();
  if (matrix >= product.matrices) return;
  int64_t first = 0;
  for (int64_t before = 0; before < matrix; ++before) first += product.counts[before];
  const int64_t count = product.counts[matrix];
  const int64_t size = product.width * product.columns;
  const uint16_t* a = product.a + first * product.width;
  auto* result = static_cast<uint16_t*>(product.result);
  if (!product.outer) {
    return PutProblem(args.problems, matrix,
                      {a, product.b + matrix * size, nullptr, result + first * product.columns, count,
                       product.columns, product.width},
                      false, product.transposed);
  }
  const bool empty = count == 0;
  PutProblem(args.problems, matrix,
             {empty ? args.zeros : a, empty ? args.zeros : product.b + first * product.columns, nullptr,
              result + matrix * size * (product.f32_result ? 2 : 1), product.width, product.columns,
              empty ? 1 : count},
             true, false);
}

template <int kLanes>
__device__ __forceinline__ void Run(const SortRows& args) {
  const int64_t listed = blockIdx.x;
  const bool routed = listed < args.rows - *args.unrouted;
  if (!routed && !args.back) return;
  const int64_t from = (args.back ? listed : args.order[listed]) * args.packs;
  const int64_t to = (args.back ? args.order[listed] : listed) * args.packs;
  using Bits = Packed<Half, kWideHalves>;  // Of either 16-bit type.
  Sweep<int64_t>(
      threadIdx.x, args.packs, kBlockThreads,
      [&](int64_t pack) { return routed ? Load<Half, kWideHalves>(args.from, from + pack) : Bits{}; },
      [&](int64_t pack, const Bits& values) { PacksOf<Half, kWideHalves>(args.to)[to + pack] = values; });
}

}  // namespace sluice::cuda

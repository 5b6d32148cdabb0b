// Two yardsticks for a ResNet-50 training step on this CPU, as a line of JSON:
//   step_ms       Its 53 convolutions alone in oneDNN, in all three directions. Each has the layout
//                 that oneDNN prefers, warm caches and no reorders, and counts with its best time.
//   fma_floor_ms  Their operations at the peak f32 rate, which no direct convolution can beat.
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <limits>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>
#include <unordered_map>

#include "absl/strings/numbers.h"

namespace sluice {
namespace {

using dnnl::memory;

constexpr int kConvolutionRuns = 8;
constexpr int kPeakRuns = 20;

struct Convolution {
  int64_t in, out, size, kernel, stride;

  auto operator<=>(const Convolution&) const = default;
  bool needs_data_gradient() const { return in != 3; }  // The images need none.
};

// Each distinct convolution, and how often it occurs.
std::map<Convolution, int> ResNet50() {
  std::map<Convolution, int> counts{{{3, 64, 224, 7, 2}, 1}};
  int64_t in = 64, size = 56, width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      const int64_t stride = block == 0 && width > 64 ? 2 : 1;
      if (block == 0) ++counts[{in, 4 * width, size, 1, stride}];
      ++counts[{in, width, size, 1, 1}];
      ++counts[{width, width, size, 3, stride}];
      size /= stride;
      ++counts[{width, 4 * width, size, 1, 1}];
      in = 4 * width;
    }
    width *= 2;
  }
  return counts;
}

double BestMilliseconds(int runs, const std::function<void()>& work) {
  std::chrono::duration<double, std::milli> best(std::numeric_limits<double>::infinity());
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

// Keeps every multiply-add unit busy, and returns the number of operations.
template <typename Vector>
[[gnu::always_inline]] inline double MultiplyAndAdd() {
  constexpr int kChains = 12, kRounds = 4'000'000, kLanes = sizeof(Vector) / sizeof(float);
  volatile float opaque = 0.5f;
  const Vector half = Vector{} + opaque;
  Vector chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = half + static_cast<float>(i);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& chain : chains) chain = chain * half + half;
  }
  Vector total = {};
#pragma GCC unroll 12
  for (const Vector& chain : chains) total += chain;
  for (int lane = 0; lane < kLanes; ++lane) opaque = total[lane];
  return 2.0 * kLanes * kChains * kRounds;
}

using Floats16 [[gnu::vector_size(64)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats4 [[gnu::vector_size(16)]] = float;

[[gnu::target("avx512f")]] double WithAvx512() { return MultiplyAndAdd<Floats16>(); }
[[gnu::target("avx2,fma")]] double WithAvx2() { return MultiplyAndAdd<Floats8>(); }

double WithWidestVectors() {
  if (__builtin_cpu_supports("avx512f")) return WithAvx512();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return WithAvx2();
  return MultiplyAndAdd<Floats4>();
}

double PeakOperationsPerMillisecond() {
  double operations = 0;
  const double milliseconds = BestMilliseconds(kPeakRuns, [&] {
    double sum = 0;
#pragma omp parallel reduction(+ : sum)
    sum += WithWidestVectors();
    operations = sum;
  });
  return operations / milliseconds;
}

double Time(const dnnl::primitive_desc& description, std::initializer_list<int> operands) {
  const dnnl::engine engine = description.get_engine();
  std::unordered_map<int, memory> buffers;
  for (const int operand : operands) {
    const memory buffer(description.query_md(dnnl::query::exec_arg_md, operand), engine);
    // About 0.01, in f32 and in bf16.
    std::memset(buffer.get_data_handle(), 0x3c, buffer.get_desc().get_size());
    buffers[operand] = buffer;
  }
  const dnnl::primitive primitive(description);
  dnnl::stream stream(engine);
  return BestMilliseconds(kConvolutionRuns, [&] {
    primitive.execute(stream, buffers);
    stream.wait();
  });
}

double TimeAllDirections(const dnnl::engine& engine, const Convolution& c, int64_t batch,
                         memory::data_type type) {
  const auto any_layout = [&](const memory::dims& dims) {
    return memory::desc(dims, type, memory::format_tag::any);
  };
  const memory::desc x = any_layout({batch, c.in, c.size, c.size});
  const memory::desc w = any_layout({c.out, c.in, c.kernel, c.kernel});
  const memory::desc y = any_layout({batch, c.out, c.size / c.stride, c.size / c.stride});
  const memory::dims stride(2, c.stride), pad(2, c.kernel / 2);
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  const dnnl::convolution_forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training, kDirect,
                                                          x, w, y, stride, pad, pad);
  double milliseconds = Time(forward, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
  const dnnl::convolution_backward_weights::primitive_desc weights(engine, kDirect, x, w, y, stride, pad, pad,
                                                                   forward);
  milliseconds += Time(weights, {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST});
  if (!c.needs_data_gradient()) return milliseconds;
  const dnnl::convolution_backward_data::primitive_desc data(engine, kDirect, x, w, y, stride, pad, pad,
                                                             forward);
  return milliseconds + Time(data, {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST});
}

void PrintFloors(int64_t batch, memory::data_type type) {
  const double peak = PeakOperationsPerMillisecond();
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  double milliseconds = 0, operations = 0;
  for (const auto& [c, count] : ResNet50()) {
    const int64_t taps = c.size / c.stride * c.kernel;
    const int directions = c.needs_data_gradient() ? 3 : 2;
    operations += 2.0 * count * directions * batch * c.in * c.out * taps * taps;
    milliseconds += count * TimeAllDirections(engine, c, batch, type);
  }
  const dnnl::version_t& version = *dnnl::version();
  std::printf(R"({"step_ms": %.1f, "fma_floor_ms": %.1f, "gflop": %.1f, "f32_peak_gflops": %.1f, )"
              R"("onednn": "%d.%d.%d"})"
              "\n",
              milliseconds, operations / peak, operations / 1e9, peak / 1e6, version.major, version.minor,
              version.patch);
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  const std::string_view type = argc == 4 ? argv[1] : "";
  int batch = 0, threads = 0;
  if ((type != "f32" && type != "bf16") || !absl::SimpleAtoi(argv[2], &batch) ||
      !absl::SimpleAtoi(argv[3], &threads) || batch < 1 || threads < 1) {
    std::fprintf(stderr, "usage: conv_floor f32|bf16 BATCH THREADS, both at least 1\n");
    return 2;
  }
  omp_set_num_threads(threads);
  using Type = dnnl::memory::data_type;
  try {
    sluice::PrintFloors(batch, type == "f32" ? Type::f32 : Type::bf16);
  } catch (const dnnl::error& error) {
    std::fprintf(stderr, "conv_floor: oneDNN cannot run these convolutions in %s here: %s\n", argv[1],
                 error.what());
    return 1;
  }
  return 0;
}

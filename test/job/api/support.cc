#include "test/job/api/support.h"

#include <cmath>
#include <thread>

#include "core/base/hash.h"

namespace sluice::test {

testing::AssertionResult Refused(const absl::Status& status, const std::vector<std::string>& parts) {
  if (!absl::IsInvalidArgument(status)) return testing::AssertionFailure() << "not a refusal: " << status;
  for (const std::string& part : parts) {
    if (status.message().find(part) == std::string::npos)
      return testing::AssertionFailure() << "no \"" << part << "\" in " << status;
  }
  return testing::AssertionSuccess();
}

JobBuilder CpuJob(Model model) { return JobBuilder(std::move(model)).Device(DeviceKind::kCpu).Threads(1); }

void OnRanks(int ranks, const std::function<void(const Cluster&)>& body) {
  std::vector<std::jthread> threads;
  for (const Cluster& cluster : Cluster::InProcess(ranks)) {
    threads.emplace_back([&body, cluster] {
      try {
        body(cluster);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << cluster.rank() << " of " << cluster.size() << ": " << error.what();
        cluster.Fail(absl::InternalError(error.what()));
      }
    });
  }
}

Tensor Noise(const std::string& name, const Shape& shape) {
  const Tensor tensor(DType::kF32, shape);
  uint64_t state = StableHash(name);
  for (float& value : tensor.values<float>()) {
    uint64_t x = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    value = static_cast<float>(x >> 40) * 0x1p-23F - 1;
    state += 0x9e3779b97f4a7c15;
  }
  return tensor;
}

Tensor Labels(const std::string& name, int64_t count) {
  std::vector<int64_t> labels;
  for (const double value : ValuesOf(Noise(name, {count})))
    labels.push_back(static_cast<int64_t>((value + 1) * 5));
  return Tensor::Of({count}, labels);
}

std::vector<double> ValuesOf(const Tensor& tensor) {
  const Tensor wide = tensor.Cast(DType::kF64);
  const std::span<const double> values = wide.values<double>();
  return {values.begin(), values.end()};
}

testing::AssertionResult Near(const Tensors& actual, const Tensors& expected, double tolerance) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " tensors, not " << expected.size();
  for (const auto& [name, tensor] : expected) {
    if (actual.at(name).shape() != tensor.shape())
      return testing::AssertionFailure() << name << " has another shape";
    const std::vector<double> got = ValuesOf(actual.at(name));
    const std::vector<double> wanted = ValuesOf(tensor);
    for (size_t i = 0; i < got.size(); ++i) {
      if (std::abs(got[i] - wanted[i]) <= tolerance * (1 + std::abs(wanted[i]))) continue;
      return testing::AssertionFailure() << name << "[" << i << "] is " << got[i] << ", not " << wanted[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace sluice::test

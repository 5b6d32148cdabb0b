// A program that shares much with the engine: Abseil, exceptions, and the name of one of OpenSSL's functions.
#include <cstdlib>
#include <iostream>
#include <stdexcept>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "sluice/sluice.h"

#ifdef NDEBUG
#error "the package turned off this project's assertions"
#endif
#if __has_include("core/tensor.h") || __has_include("job/sluice.h")
#error "the package put its inner folders on the include path"
#endif

// Ranks call OpenSSL's as they meet.
extern "C" void HMAC() { std::abort(); }

int main() {
  const sluice::Tensor x = sluice::Tensor::Of<float>({4}, {1, 2, 3, 4});
  try {
    x.At(4);
    return 1;
  } catch (const std::out_of_range&) {
  }

  const auto model = [](const sluice::Scope&, const sluice::Inputs& in) -> sluice::Outputs {
    return {{"mean", sluice::Mean(in["x"])}};
  };
  const sluice::Cluster cluster = sluice::Cluster::FromEnvironment();
  sluice::Program program = sluice::JobBuilder(model).Input("x", {4}).Compile(cluster).value();
  const double mean = program.Evaluate({{"x", x}}).value().Number("mean").value();

  absl::Mutex mutex;
  const absl::MutexLock lock(mutex);
  absl::flat_hash_map<int, absl::Cord> lines;
  for (int rank = 0; rank < 100; ++rank) lines[rank].Append(absl::StrCat("mean ", mean, "\n"));
  if (cluster.rank() == 0) std::cout << lines.at(0);
}

#include "job/grouped_matmul.h"

#include "core/ops/build.h"
#include "job/record/recorder.h"

namespace sluice {

std::vector<Value> GroupedMatMul(const std::vector<Value>& a, const std::vector<Value>& b,
                                 const std::vector<Value>& bias, Caller caller) {
  Recorder& recorder = Recorder::At(a.empty() ? Value() : a[0], caller);
  const auto ids = [&](const std::vector<Value>& values) {
    ValueIds result;
    for (const Value value : values) result.push_back(recorder.Id(value));
    return result;
  };
  std::vector<Value> products;
  for (const ValueId id : ops::GroupedMatMul(recorder.graph(), ids(a), ids(b), ids(bias)))
    products.push_back(recorder.Wrap(id));
  return products;
}

}  // namespace sluice

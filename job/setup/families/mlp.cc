// `model.mlp`
#include "job/models/models.h"
#include "job/setup/model/family.h"

namespace sluice {
namespace {

class MlpFamily final : public Family {
 public:
  Traits traits() const override {
    return {.sample = {widths().front()}, .flat_sample_key = "widths", .sample_outputs = widths().back()};
  }

  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& /*logits*/) const override {
    return {{kOutput, models::Mlp(scope, inputs.at(kInput), widths())}};
  }

 private:
  Shape widths() const { return {model().mlp().widths().begin(), model().mlp().widths().end()}; }
};

const bool kMlpIsKnown = Family::Register<MlpFamily>("mlp");

}  // namespace
}  // namespace sluice

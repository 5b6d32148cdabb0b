// `model.resnet`, whose own names are torchvision's and timm's.
#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/models/models.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/family.h"
#include "job/setup/model/renaming.h"

namespace sluice {
namespace {

constexpr Fixed kResNetFields[] = {{"model_type", R"("resnet")"},
                                   {"downsample_in_bottleneck", "false"},
                                   {"downsample_in_first_stage", "false"},
                                   {"hidden_act", R"("relu")"}};

constexpr Fixed kTimmResNet[] = {{"global_pool", R"("avg")"},
                                 {"act_layer", R"("relu")"},
                                 {"drop_path_rate", "0"},
                                 {"drop_rate", "0"},
                                 {"output_stride", "32"}};

constexpr std::string_view kTimmResNets = "resnet18 resnet26 resnet34 resnet50 resnet101 resnet152 resnet200";

constexpr Renaming kResNetNames[] = {
    {"conv1.", "resnet.embedder.embedder.convolution."},
    {"bn1.", "resnet.embedder.embedder.normalization."},
    {"layer$.#.conv$.", "resnet.encoder.stages.$.layers.#.layer.$.convolution."},
    {"layer$.#.bn$.", "resnet.encoder.stages.$.layers.#.layer.$.normalization."},
    {"layer$.#.downsample.0.", "resnet.encoder.stages.$.layers.#.shortcut.convolution."},
    {"layer$.#.downsample.1.", "resnet.encoder.stages.$.layers.#.shortcut.normalization."},
    {"fc.", "classifier.1."},
};

class ResNetFamily final : public Family {
 public:
  Traits traits() const override {
    const config::ResNet& keys = model().resnet();
    return {.sample = {keys.channels(), -1, -1},
            .sample_outputs = keys.classes(),
            .head = "fc",
            .transformers_head = "classifier.1"};
  }

  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& /*logits*/) const override {
    return {{kOutput, models::ResNet(scope, inputs.at(kInput),
                                     config::Bind<models::ResNetOptions>(model().resnet()))}};
  }

  absl::Status FollowConfig(const nlohmann::json& config, config::Model& keys) const override {
    return IsTimm(config) ? CheckTimm(config, HasTimmArchitecture(config, kTimmResNets), kTimmResNet, keys)
                          : CheckTransformers(config, kResNetFields);
  }

  std::string NamingOf(const Tensors& weights) const override {
    return HasNameThatBegins(weights, "resnet.embedder.") ? kTransformersNaming : "";
  }
  absl::StatusOr<Tensors> FromFile(Tensors weights, const std::string& naming) const override {
    return naming.empty() ? weights : ToOurNames(weights, kResNetNames);
  }
  Tensors ToFile(Tensors weights, const std::string& naming) const override {
    return naming.empty() ? weights : ToTheirNames(weights, kResNetNames);
  }
};

const bool kResNetIsKnown = Family::Register<ResNetFamily>("resnet");

}  // namespace
}  // namespace sluice

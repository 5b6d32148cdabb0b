// `model.resnet`, whose own names are torchvision's and timm's.
#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/models/models.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/family.h"
#include "job/setup/model/json_member.h"
#include "job/setup/model/pretrained.h"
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

  bool Recognises(const nlohmann::json& config) const override {
    return Member(config, "model_type") == "resnet" || HasTimmArchitecture(config, kTimmResNets);
  }

  // The weights' shapes show all, under either library's names.
  absl::Status Complete(const Pretrained& folder, JobFile::Use /*use*/, config::Model& keys) const override {
    Tensors stored;
    for (const auto& [name, shape] : folder.shapes) stored.emplace(name, Tensor(DType::kF32, shape, nullptr));
    ASSIGN_OR_RETURN(const Tensors weights, FromFile(stored, NamingOf(stored)));
    std::map<std::string, Shape> shapes;
    for (const auto& [name, weight] : weights) shapes[name] = weight.shape();
    ASSIGN_OR_RETURN(const Shape stem, ShapeIn(shapes, "conv1.weight", 4));
    config::ResNet& own = *keys.mutable_resnet();
    own.set_depth(shapes.contains("layer1.0.conv3.weight") ? 50 : 18);
    for (int stage = 1; shapes.contains(absl::StrCat("layer", stage, ".0.conv1.weight")); ++stage)
      own.add_blocks(CountNumbered(shapes, absl::StrCat("layer", stage, "."), ".conv1.weight"));
    RETURN_IF_ERROR(Follow("the stem's width", stem[0], "width", keys));
    return Follow("the stem's channels", stem[1], "channels", keys);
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

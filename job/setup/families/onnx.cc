// `model.onnx`: whatever model a file holds.
#include "absl/strings/str_join.h"
#include "core/backend/host_tensor.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/onnx/graph_hash.h"
#include "job/setup/model/family.h"
#include "job/setup/model/pretrained.h"

namespace sluice {
namespace {

class OnnxFamily final : public Family {
 public:
  absl::Status Open(const JobFile& file, JobFile::Use use, const Pretrained* weights,
                    const std::set<std::string>& resumed) override {
    const bool has_length = file.job.length_case() != config::Job::LENGTH_NOT_SET;
    const bool only_evaluates = has_length && file.job.steps() == 0 && file.job.epochs() == 0;
    std::set<std::string> saved = resumed;
    if (weights != nullptr && (only_evaluates || use == JobFile::Use::kInference)) {
      for (const auto& [name, shape] : weights->shapes) saved.insert(name);
    }
    const config::Onnx& keys = model().onnx();
    const absl::StatusOr<OnnxModel> onnx =
        OnnxModel::Load(keys.path(), {keys.train().begin(), keys.train().end()}, saved);
    ASSIGN_OR_RETURN(onnx_, file.is_bare_model ? onnx : file.places.Blame("model.onnx", onnx));
    if (only_evaluates) onnx_ = onnx->WithoutTrainingChecks();
    return absl::OkStatus();
  }

  Traits traits() const override {
    Traits traits{.imported = true};
    if (!onnx_) return traits;
    traits.inputs = onnx_->inputs();
    traits.outputs = onnx_->outputs();
    if (traits.inputs.empty()) return traits;
    // Without a rank, it may as well take images.
    traits.sample = traits.inputs[0].shape.value_or(Shape(4, -1));
    if (!traits.sample.empty()) traits.sample.erase(traits.sample.begin());
    return traits;
  }

  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& logits) const override {
    return onnx_->Logits(scope, inputs, logits);
  }

  const OnnxModel* onnx() const override { return &*onnx_; }

  // The buffers are compiled in, so a file of weights may only repeat them.
  absl::StatusOr<Tensors> FromFile(Tensors weights, const std::string& /*naming*/) const override {
    for (const auto& [further, first] : onnx_->ties()) {
      const auto given = weights.extract(further);
      if (given && !SameValues(weights.try_emplace(first, given.mapped()).first->second, given.mapped()))
        return Invalid(further, " differs from ", first, ", but the model ties them");
    }
    for (const auto& [name, buffer] : onnx_->buffers()) {
      const auto given = weights.find(name);
      if (given == weights.end()) continue;
      if (!SameValues(buffer, given->second))
        return Invalid(
            name, " differs from the model's, which is a constant and no weight; export the model again");
      weights.erase(given);
    }
    return weights;
  }

  Tensors ToFile(Tensors weights, const std::string& /*naming*/) const override {
    weights.insert(onnx_->buffers().begin(), onnx_->buffers().end());
    for (const auto& [further, first] : onnx_->ties()) {
      if (weights.contains(first)) weights[further] = weights[first];
    }
    return weights;
  }

  TrainingNotes DescribeTraining(const Training& training) const override {
    std::vector<std::string> trained;
    std::vector<std::string> fixed;
    for (const std::string& name : onnx_->parameters())
      (training.Freezes(name) ? fixed : trained).push_back(name);
    for (const auto& [name, tensor] : onnx_->buffers()) {
      if (IsFloat(tensor.dtype())) fixed.push_back(name);
    }
    std::string text = absl::StrCat("trains ", Plural(std::ssize(trained), "parameter"));
    if (!fixed.empty())
      absl::StrAppend(&text, ", and keeps ", fixed.size(),
                      " fixed, as frozen or as constants (see model.onnx.train)");
    text += "; the log names them\n";
    if (const int64_t norms = onnx_->fixed_batch_norms(); norms > 0)
      absl::StrAppend(&text, "keeps the running statistics of ", Plural(norms, "batch norm"),
                      ", as exported in eval()\n");
    for (const std::string& warning : onnx_->training_warnings())
      absl::StrAppend(&text, "warning: ", warning, "\n");
    return {text,
            absl::StrCat("trained: ", absl::StrJoin(trained, " "), "\nfixed: ", absl::StrJoin(fixed, " "))};
  }

  absl::StatusOr<Notes> Identity() const override {
    ASSIGN_OR_RETURN(const uint64_t hash, HashOfGraph(model().onnx().path(), *onnx_));
    return Notes{{"model.onnx.graph", absl::StrCat("hash ", absl::Hex(hash))}};
  }

 private:
  std::optional<OnnxModel> onnx_;
};

const bool kOnnxIsKnown = Family::Register<OnnxFamily>("onnx");

}  // namespace
}  // namespace sluice

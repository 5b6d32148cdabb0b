#include "job/setup/wiring.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/io/safetensors_file.h"
#include "job/setup/job_source.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

class Wirer {
 public:
  Wirer(const JobFile& file, const JobModel& model, Mode mode)
      : file_(file),
        job_(file.job),
        model_(model),
        mode_(mode),
        content_(SourceKindOf(SourceKeys(file, mode)).content) {}

  absl::StatusOr<Wiring> Run(bool with_loss, const std::shared_ptr<StockSource>& examples = nullptr) {
    where_ = examples ? "the example" : SourceKey(mode_, config::KindOf(SourceKeys(file_, mode_)).name());
    ASSIGN_OR_RETURN(source_, examples ? examples : OpenSource(file_, model_, mode_));
    if (source_) offered_ = source_->columns();
    for (const Family::Port& port : model_.traits().inputs) RETURN_IF_ERROR(NameInput(port));
    for (const Family::Port& port : model_.traits().optional_inputs) {
      if (with_loss && offered_.contains(port.name)) named_.insert(wiring_.inputs[port.name] = port.name);
    }
    for (int i = 0; with_loss && i < job_.loss_size(); ++i) RETURN_IF_ERROR(NameTerm(i));
    if (with_loss) RETURN_IF_ERROR(CheckKeysHaveTerms());
    for (const auto& [name, type] : offered_) {
      if (!named_.contains(name) && content_ != SourceKind::Content::kSequences)
        wiring_.unused.push_back(name);
    }
    if (source_) {
      RETURN_IF_ERROR(source_->Keep(named_));
      offered_ = source_->columns();
    }
    RETURN_IF_ERROR(FitInputs());
    // Labels come first, since a term that wants floats can cast them.
    for (const bool labels : {true, false}) {
      for (Wiring::Term& term : wiring_.terms) {
        if (!term.target.empty() && ObjectiveOf(*term.keys).targets.labels == labels)
          RETURN_IF_ERROR(Fit(term));
      }
    }
    BoundTokens();
    wiring_.contents.source = source_;
    return std::move(wiring_);
  }

 private:
  template <typename... Parts>
  absl::Status Refuse(const std::string& key, const Parts&... parts) const {
    return file_.places.Blame(key, Invalid(parts...));
  }

  absl::Status NameInput(const Family::Port& port) {
    // A model's only input need not be called as the column is.
    const bool sole = model_.traits().inputs.size() == 1 && (!source_ || offered_.contains(kInput));
    const std::string column = sole ? kInput : port.name;
    if (source_ && !offered_.contains(column))
      return Refuse(where_, "there is no column for the model's input \"", port.name, "\"; the columns are ",
                    ListNames(offered_));
    named_.insert(wiring_.inputs[port.name] = column);
    return absl::OkStatus();
  }

  absl::Status NameTerm(int index) {
    const config::LossTerm& keys = job_.loss(index);
    const Objective& objective = ObjectiveOf(keys);
    Wiring::Term& term =
        wiring_.terms.emplace_back(&keys, job_.loss_size() == 1 ? "loss" : absl::StrCat("loss[", index, "]"),
                                   keys.output(), keys.target());
    const std::pair<const char*, bool> given[] = {{"target", keys.has_target()},
                                                  {"ignore", keys.has_ignore()},
                                                  {"class_weights", !keys.class_weights().empty()},
                                                  {"delta", keys.has_delta()}};
    for (const auto& [key, is_given] : given) {
      if (is_given && std::ranges::count(objective.own_keys, key) == 0)
        return Refuse(term.key, KindName(keys), " has no use for the key ", key);
    }
    const std::vector<Family::Port>& outputs = model_.traits().outputs;
    if (term.output.empty() && outputs.size() == 1) term.output = outputs[0].name;
    const auto port = std::ranges::find(outputs, term.output, &Family::Port::name);
    if (port == outputs.end()) {
      const auto print = [](std::string* out, const Family::Port& each) { out->append(each.name); };
      return Refuse(
          term.key,
          keys.has_output() ? "the model has no output \"" + term.output + "\"" : "it must name an output",
          "; the model's outputs are [", absl::StrJoin(outputs, ", ", print), "]");
    }
    if (objective.targets.binary && port->meaning == OnnxModel::Meaning::kSigmoids)
      return Refuse(term.key, KindName(keys), " takes logits, but the output \"", term.output,
                    "\" is of a sigmoid; export the model without that");
    return objective.targets.dense ? NameTarget(term) : absl::OkStatus();
  }

  absl::Status NameTarget(Wiring::Term& term) {
    if (term.target.empty() && (!source_ || offered_.contains(kTarget))) term.target = kTarget;
    std::vector<std::string> spare;
    for (const auto& [name, type] : offered_) {
      if (std::ranges::count(wiring_.inputs | std::views::values, name) == 0) spare.push_back(name);
    }
    if (term.target.empty() && spare.size() == 1) term.target = spare[0];
    if (source_ && !offered_.contains(term.target)) {
      return Refuse(term.key, where_, " has no column \"", term.target.empty() ? kTarget : term.target, "\"",
                    term.target.empty() && !spare.empty() ? ", so the loss must name its target" : "",
                    "; the columns are ", ListNames(offered_));
    }
    named_.insert(term.target);
    return absl::OkStatus();
  }

  absl::Status CheckKeysHaveTerms() const {
    const std::string kind = KindName(job_.loss(0));
    if (job_.has_class_axis() && !Classifies(job_)) return Refuse("class_axis", kind, " has no classes");
    if (job_.has_class_axis() && job_.class_axis() == 0)
      return Refuse("class_axis", "must be 1 or -1, not 0");
    if (job_.class_axis() == 1 && model_.traits().language)
      return Refuse("class_axis", "a language model has its classes on axis -1, not 1");
    if (job_.label_smoothing() > 0 &&
        std::ranges::count(job_.loss(), config::LossTerm::CROSS_ENTROPY, &config::LossTerm::kind) == 0)
      return Refuse("label_smoothing", kind, " has no labels to smooth");
    return absl::OkStatus();
  }

  absl::StatusOr<Shape> SampleOf(size_t input) const {
    const Family::Port& port = model_.traits().inputs[input];
    const std::string& column = wiring_.inputs.at(port.name);
    if (source_) {
      if (const DType stored = source_->StoredType(column); IsFloat(stored) && !IsFloat(port.dtype))
        return source_->Blame(column, Invalid("the inputs are ", NameOf(stored), ", but the model takes ",
                                              NameOf(port.dtype), " for \"", port.name, "\""));
      return offered_.at(column).shape;
    }
    const auto& given = SourceKeys(file_, mode_).synthetic().shape();
    const std::optional<Shape> own = model_.UsualSample(input);
    if (!given.empty() && (input == 0 || !own)) return Shape(given.begin(), given.end());
    const std::string key = SourceKey(mode_, "synthetic.shape");
    if (!own) return Invalid(file_.places.Of(key), ": missing key \"", key, "\"");
    return *own;
  }

  absl::Status FitInputs() {
    rows_ = std::min<int64_t>(job_.data().batch(), samples());
    Shapes shapes;
    for (size_t input = 0; const Family::Port& port : model_.traits().inputs) {
      ASSIGN_OR_RETURN(const Shape sample, SampleOf(input++));
      shapes[port.name] = WithRows(rows_, sample);
      // Photographs are cast on the device.
      wiring_.contents.columns[wiring_.inputs[port.name]] = {
          content_ == SourceKind::Content::kPhotos ? offered_.at(wiring_.inputs[port.name]).dtype
                                                   : port.dtype,
          sample};
    }
    for (const Family::Port& port : model_.traits().optional_inputs) {
      if (!wiring_.inputs.contains(port.name)) continue;
      const Shape& first = wiring_.contents.columns[wiring_.inputs[model_.input_name()]].shape;
      if (offered_.at(port.name).shape != first || IsFloat(source_->StoredType(port.name)))
        return source_->Blame(port.name, Invalid("the column \"", port.name, "\" must be integers of ",
                                                 ToString(first), " for each sample, as the tokens are"));
      wiring_.contents.columns[port.name] = {port.dtype, first};
    }
    ASSIGN_OR_RETURN(probed_, model_.Probe(shapes));
    return absl::OkStatus();
  }

  // For one sample's output and target. Synthetic data has none of the second.
  absl::StatusOr<bool> HasClassesFirst(const Wiring::Term& term, const Shape& output,
                                       const Shape& target) const {
    if (output.size() < 2 || model_.traits().language) return false;
    if (job_.has_class_axis()) return job_.class_axis() == 1;
    const bool first_fits = target == output || target == Shape(output.begin() + 1, output.end());
    const bool last_fits = target == output || target == Shape(output.begin(), output.end() - 1);
    // Masks are for images, whose channels come first.
    if (!last_fits || !first_fits || content_ == SourceKind::Content::kPhotos) return first_fits;
    if (content_ == SourceKind::Content::kSequences) return false;
    return Refuse(term.key, "the model gives ", ToString(output),
                  " for each sample, whose first or last axis could ",
                  "be the classes; set class_axis to 1, as in PyTorch, or to -1");
  }

  absl::Status Fit(Wiring::Term& term) {
    const Shape& whole = probed_.outputs.at(term.output);
    if (whole.empty() || whole[0] != rows_)
      return Refuse(model_.key(), "the model gives ", ToString(whole), " for a batch of ", rows_,
                    ", but its output \"", term.output, "\" must have the samples on axis 0");
    const Shape output(whole.begin() + 1, whole.end());
    const Objective::Targets takes = ObjectiveOf(*term.keys).targets;
    const Shape target = source_ ? offered_.at(term.target).shape : Shape();
    const bool floats = source_ && IsFloat(source_->StoredType(term.target));
    const bool like_mask = content_ == SourceKind::Content::kPhotos && output == target;
    term.one_channel = takes.binary && source_ && !floats && (like_mask || output == WithRows(1, target));
    if (term.one_channel) {
      term.class_axis = 1;
      return Claim(term, {DType::kI64, target}, {.classes = 2});
    }
    if (takes.labels) {
      if (output.empty())
        return Refuse(term.key, KindName(*term.keys),
                      " needs classes, but the model gives one number for each sample");
      if (output.size() == 1 && model_.traits().outputs.size() == 1)
        RETURN_IF_ERROR(model_.CheckClassesFit(output[0]));
      ASSIGN_OR_RETURN(const bool first, HasClassesFirst(term, output, target));
      term.class_axis = first ? 1 : -1;
    }
    if (source_ ? target == output && (floats || takes.binary || !takes.labels) : !takes.labels)
      return Claim(term, {DType::kF32, output}, UseOfDense(term, output, floats));
    return takes.labels ? FitLabels(term, output, target, floats)
                        : Misfit(term, "targets shaped like the model's outputs, " +
                                           ToString(WithRows(samples(), output)));
  }

  // Of targets like the output.
  static ColumnUse UseOfDense(const Wiring::Term& term, const Shape& output, bool floats) {
    const Objective::Targets takes = ObjectiveOf(*term.keys).targets;
    if (takes.binary) return floats ? ColumnUse{.probabilities = true} : ColumnUse{.classes = 2};
    if (!takes.labels) return {};
    const int64_t classes = term.class_axis == 1 ? output.front() : output.back();
    return {.probabilities = true, .distributions = ElementCount(output) / std::max<int64_t>(classes, 1)};
  }

  absl::Status FitLabels(Wiring::Term& term, Shape rows, const Shape& target, bool floats) {
    const auto classes = term.class_axis == 1 ? rows.begin() : rows.end() - 1;
    term.classes = *classes;
    rows.erase(classes);
    if (!source_ || (!floats && target == rows))
      return Claim(term, {DType::kI64, rows}, {.classes = term.classes});
    return Misfit(
        term, absl::StrCat("one whole-number label for each ",
                           rows.empty() ? "sample" : "row of classes, " + ToString(WithRows(samples(), rows)),
                           ", or else floats like its logits"));
  }

  absl::Status Misfit(const Wiring::Term& term, std::string_view needed) const {
    return source_->Blame(term.target,
                          Invalid(KindName(*term.keys), " needs ", needed, ", but the targets are ",
                                  NameOf(source_->StoredType(term.target)),
                                  ToString(WithRows(samples(), offered_.at(term.target).shape)),
                                  ", in the column \"", term.target, "\""));
  }

  absl::Status Claim(const Wiring::Term& term, const ColumnType& type, ColumnUse own) {
    if (const auto [known, is_new] = wiring_.contents.columns.try_emplace(term.target, type);
        known->second.shape != type.shape)
      return Refuse(term.key, "it needs \"", term.target, "\" as ", ToString(type.shape),
                    " for each sample, but that is ", ToString(known->second.shape), "; name another target");
    if (!own.classes && !own.probabilities) return absl::OkStatus();
    if (term.keys->has_ignore()) own.ignore = term.keys->ignore();
    ColumnUse& use = wiring_.contents.uses.try_emplace(term.target, own).first->second;
    if (use.ignore != own.ignore)
      return Refuse(term.key, "all terms with the target \"", term.target, "\" must ignore the same label");
    use.classes = std::min(use.classes, own.classes);
    return absl::OkStatus();
  }

  // Other indices may count from the end, and each step checks them.
  void BoundTokens() {
    const bool tokens = model_.traits().language || content_ == SourceKind::Content::kSequences;
    for (const Family::Port& port : model_.traits().inputs) {
      if (IsFloat(port.dtype) || (!tokens && source_)) continue;
      std::optional<int64_t>& vocabulary = wiring_.contents.uses[wiring_.inputs[port.name]].vocabulary;
      const Shape& output = probed_.outputs.begin()->second;
      // A further input that indexes nothing is taken for a mask.
      const int64_t otherwise = &port != model_.traits().inputs.data() ? 2
                                : output.size() > 1                    ? output.back()
                                                                       : 1;
      vocabulary = probed_.vocabularies.contains(port.name) ? probed_.vocabularies[port.name] : otherwise;
    }
  }

  int64_t samples() const { return source_ ? source_->samples() : job_.data().batch(); }

  const JobFile& file_;
  const config::Job& job_;
  const JobModel& model_;
  Mode mode_;
  SourceKind::Content content_;
  std::string where_;
  std::shared_ptr<StockSource> source_;
  Columns offered_;
  std::set<std::string> named_;
  int64_t rows_ = 0;
  JobModel::Probed probed_;
  Wiring wiring_;
};

}  // namespace

absl::StatusOr<Wiring> Wiring::Of(const JobFile& file, const JobModel& model, Mode mode) {
  return Wirer(file, model, mode).Run(/*with_loss=*/true);
}

absl::StatusOr<Wiring> Wiring::Of(const JobFile& file, const JobModel& model, const Tensors& examples) {
  ASSIGN_OR_RETURN(std::shared_ptr<Source> source, sources::InMemory(examples));
  return Wirer(file, model, Mode::kTrain).Run(/*with_loss=*/true, StockSource::Of(std::move(source)));
}

absl::StatusOr<Wiring> Wiring::OfInputs(const JobFile& file, const JobModel& model, Mode mode) {
  return Wirer(file, model, mode).Run(/*with_loss=*/false);
}

}  // namespace sluice

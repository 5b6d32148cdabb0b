#include "job/record/job_spec.h"

#include "core/backend/communicator.h"
#include "core/base/status.h"

namespace sluice {

Shape StepKind::ShapeOf(const InputSpec& input) const {
  if (const auto given = shapes.find(input.name); given != shapes.end()) return given->second;
  Shape shape = input.shape;
  if (input.batched) shape[0] = batch;
  return shape;
}

std::string ToString(const StepKind& kind) {
  std::string text =
      absl::StrCat(kind.mode == Mode::kTrain ? "a training" : "an evaluation", " batch of ", kind.batch);
  if (!kind.entry.empty()) absl::StrAppend(&text, " for \"", kind.entry, "\"");
  for (const auto& [name, shape] : kind.shapes) absl::StrAppend(&text, ", with ", name, " ", ToString(shape));
  return text;
}

int64_t EntrySpec::batch(const Shapes& shapes) const {
  std::optional<int64_t> declared;
  for (const InputSpec& input : inputs) {
    if (!input.batched || input.shape.empty()) continue;
    const auto given = shapes.find(input.name);
    if (given != shapes.end() && !given->second.empty()) return given->second[0];
    declared = declared.value_or(input.shape[0]);
  }
  return declared.value_or(1);
}

double JobSpec::timeout() const { return timeout_seconds.value_or(kDefaultTimeoutSeconds); }

bool JobSpec::averages() const {
  return std::ranges::any_of(entries(),
                             [](const EntrySpec* entry) { return entry->training.average.has_value(); });
}

std::vector<const EntrySpec*> JobSpec::entries() const {
  std::vector<const EntrySpec*> all{this};
  for (const EntrySpec& entry : further) all.push_back(&entry);
  return all;
}

absl::StatusOr<const EntrySpec*> JobSpec::FindEntry(const std::string& name) const {
  if (name.empty()) return this;
  if (const auto found = std::ranges::find(further, name, &EntrySpec::name); found != further.end())
    return &*found;
  const auto print = [](std::string* out, const EntrySpec& entry) { out->append(entry.name); };
  return Invalid("the job has no entry \"", name,
                 "\"; it has: ", further.empty() ? "none" : absl::StrJoin(further, ", ", print));
}

bool JobSpec::varies() const {
  return !std::ranges::all_of(further, &EntrySpec::on_demand) ||
         std::ranges::any_of(inputs, &InputSpec::varies);
}

absl::StatusOr<StepKind> JobSpec::Complete(StepKind kind) const {
  ASSIGN_OR_RETURN(const EntrySpec* entry, FindEntry(kind.entry));
  if (predicts) kind.batch = 1;
  if (kind.batch < 1) return Invalid("the batch size is ", kind.batch, ", but must be at least 1");
  for (const auto& [name, shape] : kind.shapes) RETURN_IF_ERROR(CheckKnown("input", name, entry->inputs));
  for (const InputSpec& input : entry->inputs) {
    TensorType wanted{input.dtype, input.shape};
    if (input.batched && !wanted.shape.empty()) wanted.shape[0] = predicts ? kAnySize : kind.batch;
    if (const auto given = kind.shapes.find(input.name); given != kind.shapes.end()) {
      RETURN_IF_ERROR(CheckType("input", input.name, {input.dtype, given->second}, wanted));
      if (!predicts && !input.varies()) kind.shapes.erase(given);
    } else if (input.varies()) {
      return Invalid("the input \"", input.name, "\" is declared as ", ToString(input.shape),
                     ", so Prepare and each step must give its shape");
    } else if (predicts) {
      kind.shapes[input.name] = input.shape;
    }
  }
  return kind;
}

absl::StatusOr<std::vector<StepKind>> JobSpec::FindKindsToPrepare() const {
  std::vector<StepKind> kinds;
  // Those that read averages come last, when it is known which weights have one.
  std::vector<const EntrySpec*> ordered = entries();
  std::ranges::stable_partition(ordered, std::not_fn(&EntrySpec::from_average));
  for (const EntrySpec* entry : ordered) {
    if (entry->on_demand) continue;
    std::vector<StepKind> wanted = entry->prepared;
    const bool varies = std::ranges::any_of(entry->inputs, &InputSpec::varies);
    // Its first call will tell its shapes and its weights. With a further entry, that could be too late for
    // SetWeights.
    if (varies && predicts && further.empty() && wanted.empty()) break;
    const auto own = std::ranges::find(wanted, entry->mode(), &StepKind::mode);
    if (varies && own != wanted.end()) {
      std::rotate(wanted.begin(), own, own + 1);
    } else {
      wanted.insert(wanted.begin(), {entry->mode(), entry->batch(), entry->name});
    }
    for (StepKind& given : wanted) {
      if (given.batch == kAnySize && !given.shapes.empty()) given.batch = entry->batch(given.shapes);
      ASSIGN_OR_RETURN(StepKind kind, Complete(given));
      if (std::ranges::count(kinds, kind) == 0) kinds.push_back(std::move(kind));
    }
  }
  return kinds;
}

absl::Status CheckType(std::string_view what, const std::string& name, const TensorType& given,
                       const TensorType& wanted) {
  const auto allows = [](int64_t size, int64_t actual) {
    return actual >= 0 && (size == kAnySize || size == actual);
  };
  if (given.dtype == wanted.dtype && std::ranges::equal(wanted.shape, given.shape, allows))
    return absl::OkStatus();
  const auto print = [](std::string* out, int64_t size) {
    *out += size == kAnySize ? "any" : absl::StrCat(size);
  };
  return Invalid("the ", what, " \"", name, "\" is ", ToString(given), ", but must be ", NameOf(wanted.dtype),
                 "[", absl::StrJoin(wanted.shape, ",", print), "]");
}

}  // namespace sluice

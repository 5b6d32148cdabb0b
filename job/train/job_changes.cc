#include "job/train/job_changes.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/ranks/cluster_state.h"

namespace sluice {
namespace {

using Values = std::map<std::string, std::string>;

constexpr char kUnset[] = "not set";

using Rule = config::Rule;

// Of a key of the job file, or of one that DataValues adds.
Rule::Resuming ResumingOf(std::string_view key) {
  if (key == "data.train.contents" || key == "data.train.modified" || key == "data.train.values")
    return Rule::NOTICED;
  const config::SectionType* section = config::Job::descriptor();
  for (const std::string_view name : absl::StrSplit(key, '.')) {
    const config::Field* field = section != nullptr ? section->FindFieldByName(std::string(name)) : nullptr;
    if (field == nullptr) break;
    if (config::RuleOf(*field).has_resuming()) return config::RuleOf(*field).resuming();
    section = field->message_type();
  }
  return Rule::REFUSED;
}

// The name of the job's schedule, if that takes its length from the run's; or "".
std::string ScheduleOfOpenLength(const config::Job& job, const Notes& now) {
  const config::Schedule& schedule = job.optimizer().schedule();
  if (schedule.kind_case() == config::Schedule::KIND_NOT_SET) return "";
  std::string name(config::KindOf(schedule).name());
  const auto length = now.find(absl::StrCat("optimizer.schedule.", name, ".total_steps"));
  return length != now.end() && length->second == kUnset ? name : "";
}

struct Difference {
  std::string key;
  std::string first;
  std::string second;
};

// In the order of keys, so a choice such as "optimizer" comes before the keys that follow from it.
std::vector<Difference> Differences(Values first, Values second) {
  for (const auto& [key, value] : first) second.try_emplace(key, kUnset);
  std::vector<Difference> differences;
  for (const auto& [key, value] : second) {
    const std::string& other = first.try_emplace(key, kUnset).first->second;
    if (other != value && ResumingOf(key) != Rule::OF_ONE_HOST) differences.push_back({key, other, value});
  }
  return differences;
}

// These tell a key that was left out from one that its release did not have.
void AddUnsetKeys(const google::protobuf::Message& section, const std::string& prefix, Values& values) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  for (int i = 0; i < section.GetDescriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = section.GetDescriptor()->field(i);
    const std::string key = absl::StrCat(prefix, field->name());
    if (field->message_type() == nullptr) {
      if (!field->options().GetExtension(config::rule).path()) values.try_emplace(key, kUnset);
    } else if (field->containing_oneof() == nullptr || reflection.HasField(section, field)) {
      if (field->message_type()->oneof_decl_count() > 0) values.try_emplace(key, kUnset);
      AddUnsetKeys(reflection.GetMessage(section, field), key + ".", values);
    }
  }
}

// Giving one key of `data.image` must not seem to change the others from unset to their defaults.
Values ValuesWithDefaults(config::Job job) {
  job.mutable_data()->mutable_image();
  return ValuesByKey(job);
}

// All that the checkpoints of the first release say of the samples' values.
std::string HashOfFirstRows(const Dataset& data) {
  constexpr int64_t kRows = 4;
  if (data.synthetic() || data.batches().per_epoch() == 0) return "none";
  const Tensors rows = data.NewRows(std::min(kRows, data.batches().Size(0)));
  if (!data.Read(0, 0, rows).ok()) return "unreadable";  // The first step will say why.
  uint64_t hash = StableHash("");
  for (const auto& [name, tensor] : rows)
    hash = StableHash({static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())}, hash);
  return absl::StrCat("hash ", absl::Hex(hash));
}

// What the job's keys do not say.
Values DataValues(const JobSetup& setup) {
  Values values;
  const auto add = [&](const std::string& key, const Dataset& data) {
    values[key + ".samples"] = absl::StrCat(data.batches().samples);
    values[key + ".shape"] = ToString(data.InputShape(data.batches().samples));
    Notes contents = data.identity();
    if (data.photos() == nullptr) contents["values"] = HashOfFirstRows(data);
    for (const auto& [name, value] : contents) values[absl::StrCat(key, ".", name)] = value;
  };
  add("data.train", setup.train());
  if (setup.eval()) add("data.eval", *setup.eval());
  return values;
}

absl::Status CheckRanksHave(const Values& own, const Cluster& cluster) {
  std::vector<std::string> lines;
  for (const auto& [key, value] : own) lines.insert(lines.end(), {key, absl::Utf8SafeCEscape(value)});
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGather(absl::StrJoin(lines, "\n")));
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const std::vector<Difference> differences =
        Differences(absl::StrSplit(all[0], '\n'), absl::StrSplit(all[rank], '\n'));
    if (differences.empty()) continue;
    const auto& [key, first, second] = differences[0];
    return Invalid("all ranks must run one job, but ", key, " is ", first, " on rank 0 and ", second,
                   " on rank ", rank);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRanksAgree(const JobSetup& setup, const Cluster& cluster) {
  RETURN_IF_ERROR(CheckRanksHave(ValuesWithDefaults(setup.file().job), cluster));
  Values values = DataValues(setup);
  // A run that is still going has another newest checkpoint from one moment to the next.
  if (const Pretrained* weights = setup.model().pretrained(); weights != nullptr && weights->stands_in)
    values["model.weights"] = std::filesystem::path(weights->path).filename();
  // Each host may have its own copy.
  std::erase_if(values, [](const auto& value) { return value.first.ends_with(kModified); });
  // A hash says least about what differs, so it comes last.
  Values telling = values;
  std::erase_if(telling, [](const auto& value) { return value.first.ends_with(kContents); });
  RETURN_IF_ERROR(CheckRanksHave(telling, cluster));
  return CheckRanksHave(values, cluster);
}

Notes DescribeKeys(const config::Job& job) {
  Notes notes = ValuesWithDefaults(job);
  AddUnsetKeys(job, "", notes);
  std::erase_if(notes, [](const auto& note) { return ResumingOf(note.first) == Rule::OF_ONE_HOST; });
  return notes;
}

absl::StatusOr<Notes> DescribeJob(const JobSetup& setup) {
  const config::Job& job = setup.file().job;
  Notes notes = DescribeKeys(job);
  notes.merge(DataValues(setup));
  ASSIGN_OR_RETURN(Notes of_model, setup.model().family().Identity());
  notes.merge(of_model);
  return notes;
}

absl::StatusOr<std::vector<std::string>> ChangesSince(const JobSetup& setup, const Notes& now,
                                                      const Notes& earlier, const std::string& path) {
  if (!earlier.contains("model"))
    return std::vector{
        absl::StrCat(path, " does not say what job it is from, so only its tensors were checked")};
  const config::Job& job = setup.file().job;
  const std::string schedule = ScheduleOfOpenLength(job, now);
  std::vector<std::string> notices;
  for (const auto& [key, then, value] : Differences(earlier, now)) {
    if (!earlier.contains(key) || !now.contains(key)) continue;
    // An imported model's buffers are declared by freezing them. Its hash shows whether its declarations
    // still name the same parameters.
    if (ResumingOf(key) == Rule::NOTICED || (key == "model.freeze" && setup.model().traits().imported)) {
      notices.push_back(absl::StrCat(key, " has changed from ", then, " to ", value));
      if (!schedule.empty() && (key == "steps" || key == "epochs"))
        notices.back() +=
            ", and the " + schedule + " schedule's length with it; set its total_steps to keep that";
    } else if (ResumingOf(key) == Rule::REFUSED) {
      return Invalid(setup.file().places.Of(key), ": ", key, " is ", value, " here, but ", then, " in ", path,
                     "; a run can resume only with the same model, optimizer and order of samples");
    }
  }
  return notices;
}

absl::Status CheckSameSamples(const JobSetup& setup, const Notes& now, const Notes& earlier,
                              const std::string& path) {
  for (const auto& [key, then, value] : Differences(earlier, now)) {
    // Not the file's time, since a job may copy its data to the node at each start.
    if (!earlier.contains(key) || !now.contains(key) || key != absl::StrCat("data.train.", kContents))
      continue;
    return setup.file().places.Blame(
        "data.train", Invalid("the samples have changed since ", path,
                              " was saved; to go on with them as they are now, start the run with --resume"));
  }
  return absl::OkStatus();
}

}  // namespace sluice

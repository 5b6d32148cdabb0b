#include "job/train/job_changes.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/config/job_file.h"
#include "job/config/schema.h"
#include "job/ranks/cluster_state.h"

namespace sluice {
namespace {

using Values = std::map<std::string, std::string>;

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
std::string ScheduleOfOpenLength(const Notes& now) {
  std::string name = now.contains("optimizer.schedule") ? now.at("optimizer.schedule") : "";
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

// Checkpoints hold this, and for a user's own source it is all that tells its samples apart.
std::string HashOfFirstRows(const Dataset& data) {
  constexpr int64_t kRows = 4;
  if (data.synthetic() || data.batches().per_epoch() == 0) return "none";
  const Tensors rows = data.NewRows(std::min(kRows, data.batches().Size(0)));
  if (!data.ReadUnmixed(0, 0, rows).ok()) return "unreadable";  // The first step will say why.
  uint64_t hash = StableHash("");
  for (const auto& [name, tensor] : rows)
    hash = StableHash({static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())}, hash);
  return absl::StrCat("hash ", absl::Hex(hash));
}

// What the job's keys do not say.
Values DataValues(const TrainingJob& job) {
  Values values;
  const auto add = [&](const std::string& key, const Dataset& data) {
    values[key + ".samples"] = absl::StrCat(data.batches().samples);
    for (const auto& [name, type] : data.columns()) {
      values[absl::StrCat(key, ".shape", name == kInput ? "" : " of " + name)] =
          ToString(WithRows(data.batches().samples, type.shape));
    }
    Notes contents = data.synthetic() ? Notes() : data.source()->identity();
    if (data.photos() == nullptr) contents["values"] = HashOfFirstRows(data);
    for (const auto& [name, value] : contents) values[absl::StrCat(key, ".", name)] = value;
  };
  add("data.train", job.train());
  if (job.eval()) add("data.eval", *job.eval());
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

absl::Status CheckRanksAgree(const TrainingJob& job, const Cluster& cluster) {
  RETURN_IF_ERROR(CheckRanksHave(job.Keys(), cluster));
  Values values = DataValues(job);
  values.merge(job.FleetingValues());
  // Each host may have its own copy.
  std::erase_if(values, [](const auto& value) { return value.first.ends_with(kModified); });
  // A hash says least about what differs, so it comes last.
  Values telling = values;
  std::erase_if(telling, [](const auto& value) { return value.first.ends_with(kContents); });
  RETURN_IF_ERROR(CheckRanksHave(telling, cluster));
  return CheckRanksHave(values, cluster);
}

Notes Lasting(Notes keys) {
  std::erase_if(keys, [](const auto& note) { return ResumingOf(note.first) == Rule::OF_ONE_HOST; });
  return keys;
}

absl::StatusOr<Notes> DescribeJob(const TrainingJob& job) {
  Notes notes = Lasting(job.Keys());
  notes.merge(DataValues(job));
  ASSIGN_OR_RETURN(Notes of_model, job.ModelIdentity());
  notes.merge(of_model);
  return notes;
}

absl::StatusOr<std::vector<std::string>> ChangesSince(const TrainingJob& job, const Notes& now,
                                                      const Notes& earlier, const std::string& path) {
  if (!earlier.contains("model"))
    return std::vector{
        absl::StrCat(path, " does not say what job it is from, so only its tensors were checked")};
  const std::string schedule = ScheduleOfOpenLength(now);
  const auto shares = now.find("parallel.fixed_shares");
  const bool same_shares = shares != now.end() && shares->second != kUnset &&
                           earlier.contains(shares->first) && earlier.at(shares->first) == shares->second;
  std::vector<std::string> notices;
  for (const auto& [key, then, value] : Differences(earlier, now)) {
    if (!earlier.contains(key) || !now.contains(key)) continue;
    if (same_shares && (key == "parallel.tensor" || key == "parallel.context")) {
      // With fixed shares, auto leaves these at 1.
      if (std::set<std::string>{then, value} == std::set<std::string>{"1", std::string(kUnset)}) continue;
      return Invalid(
          job.Label(key), " is ", value, " here, but ", then, " in ", path,
          ", which changes the bits that fixed_shares promises; keep it, or leave out fixed_shares");
    }
    if (ResumingOf(key) == Rule::NOTICED || job.Excuses(key)) {
      notices.push_back(absl::StrCat(key, " has changed from ", then, " to ", value));
      if (!schedule.empty() && (key == "steps" || key == "epochs"))
        notices.back() +=
            ", and the " + schedule + " schedule's length with it; set its total_steps to keep that";
    } else if (ResumingOf(key) == Rule::REFUSED) {
      return Invalid(job.Label(key), " is ", value, " here, but ", then, " in ", path,
                     "; a run can resume only with the same model, optimizer and order of samples");
    }
  }
  return notices;
}

absl::Status CheckSameSamples(const TrainingJob& job, const Notes& now, const Notes& earlier,
                              const std::string& path) {
  for (const auto& [key, then, value] : Differences(earlier, now)) {
    // Not the file's time, since a job may copy its data to the node at each start.
    if (!earlier.contains(key) || !now.contains(key) || key != absl::StrCat("data.train.", kContents))
      continue;
    return job.Refuse("data.train", "the samples have changed since ", path,
                      " was saved; to go on with them as they are now, start the run with --resume");
  }
  return absl::OkStatus();
}

}  // namespace sluice

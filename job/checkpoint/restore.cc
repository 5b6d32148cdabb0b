#include "job/checkpoint/restore.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/checkpoint/archive.h"
#include "job/ranks/cluster_state.h"

namespace sluice::checkpoint {
namespace {

// State that comes and goes with dropout and with f16, neither of which makes it another job.
struct OptionalState {
  std::string_view name;
  bool counts_steps;  // Then it would have reached the step by now. The others start afresh.
};
constexpr OptionalState kOptionalState[] = {{"draws", true},
                                            {"evaluation_draws", false},
                                            {"updates", true},
                                            {"loss_scale", false},
                                            {"good_steps", false}};

// How the names of a variable's optimizer begin: "optimizer/", or "optimizer/ENTRY/" if that has a step
// count.
std::string PrefixOf(const std::string& name, const auto& variables) {
  const std::string longer = name.substr(0, name.find('/', kOptimizerPrefix.size()) + 1);
  const auto steps = variables.find(longer + "step");
  const bool of_entry =
      !longer.empty() && steps != variables.end() && steps->second.type.dtype == DType::kI64;
  return of_entry ? longer : std::string(kOptimizerPrefix);
}

const OptionalState* FindOptional(const std::string& name, const auto& variables) {
  const std::string prefix = PrefixOf(name, variables);
  const OptionalState* found = std::ranges::find_if(
      kOptionalState, [&](const OptionalState& state) { return name == absl::StrCat(prefix, state.name); });
  return found == std::end(kOptionalState) ? nullptr : found;
}

// "exp_avg and exp_avg_sq", from names such as "optimizer/exp_avg/fc.weight".
std::string OptimizerStateOf(const auto& variables) {
  std::set<std::string_view> kinds;
  for (const auto& [name, variable] : variables) {
    std::string_view rest = name;
    if (!name.starts_with(kStatePrefix) && absl::ConsumePrefix(&rest, PrefixOf(name, variables)) &&
        rest.find('/') != std::string_view::npos)
      kinds.insert(rest.substr(0, rest.find('/')));
  }
  return kinds.empty() ? "nothing" : absl::StrJoin(kinds, " and ");
}

// Whether the checkpoint has it, as the job needs it.
bool Holds(const Manifest& manifest, const std::string& name, const JobCompiler::KnownVariable& variable) {
  const auto saved = manifest.variables.find(name);
  return saved != manifest.variables.end() && saved->second.type == variable.type;
}

std::string ListSome(std::string_view what, std::span<const std::string> items) {
  constexpr size_t kListed = 6;
  if (items.empty()) return "";
  return absl::StrCat("; ", items.size(), " ", what, ": ",
                      absl::StrJoin(items.first(std::min(kListed, items.size())), ", "),
                      items.size() > kListed ? ", ..." : "");
}

// Of the weights, or of the optimizer's state.
std::string Differences(const Manifest& manifest, const JobCompiler& compiler, bool of_optimizer) {
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> misshapen;
  for (const auto& [name, variable] : compiler.variables()) {
    if (name.starts_with(kOptimizerPrefix) != of_optimizer) continue;
    const auto saved = manifest.variables.find(name);
    // A job that does not train may serve another batch.
    if (name.starts_with(kStatePrefix) && !compiler.variables().contains(kStepVariable)) continue;
    if (saved == manifest.variables.end()) {
      if (FindOptional(name, compiler.variables()) == nullptr && !name.starts_with(kStatePrefix))
        missing.push_back(name);
    } else if (saved->second.type != variable.type) {
      misshapen.push_back(absl::StrCat(name, " was saved as ", ToString(saved->second.type), " but is now ",
                                       ToString(variable.type)));
    }
  }
  // A job that does not train just takes the weights.
  const bool wanted = !of_optimizer || compiler.variables().contains(kStepVariable);
  for (const auto& [name, variable] : manifest.variables) {
    if (wanted && name.starts_with(kOptimizerPrefix) == of_optimizer &&
        !compiler.variables().contains(name) && FindOptional(name, manifest.variables) == nullptr &&
        !name.starts_with(kStatePrefix)) {
      extra.push_back(name);
    }
  }
  return ListSome("of another shape or type", misshapen) + ListSome("only in the job", missing) +
         ListSome("only in the checkpoint", extra);
}

absl::Status CheckFit(const std::string& path, const Manifest& manifest, const JobCompiler& compiler) {
  if (const std::string weights = Differences(manifest, compiler, false); !weights.empty())
    return Invalid(path, " does not fit the job's model", weights);
  const std::string state = Differences(manifest, compiler, true);
  if (state.empty()) return absl::OkStatus();
  const std::string saved = OptimizerStateOf(manifest.variables);
  const std::string wanted = OptimizerStateOf(compiler.variables());
  if (saved == wanted)
    return Invalid(path, " does not fit the job, which trains other parameters or keeps other state", state);
  return Invalid(path, " does not fit the job's optimizer, which keeps ", wanted,
                 " for each parameter; the checkpoint has ", saved);
}

std::vector<std::string> NoticesFor(const std::string& path, const Manifest& manifest,
                                    const JobCompiler& compiler) {
  std::vector<std::string> notices;
  const bool trains = compiler.variables().contains(kStepVariable);
  if (const bool scaled = compiler.variables().contains(kLossScale);
      trains && scaled != manifest.variables.contains(kLossScale)) {
    notices.push_back(path + (scaled ? " was not trained in f16, so the loss scale starts afresh"
                                     : " was trained in f16; its loss scale is dropped, and the steps that "
                                       "it skipped now count as updates"));
  }
  std::vector<std::string> fresh;
  std::vector<std::string> unused;
  for (const auto& [name, variable] : compiler.variables()) {
    if (name.starts_with(kStatePrefix) && !Holds(manifest, name, variable)) fresh.push_back(name);
  }
  for (const auto& [name, variable] : manifest.variables) {
    if (trains && name.starts_with(kStatePrefix) && !compiler.variables().contains(name))
      unused.push_back(name);
  }
  const std::string state = ListSome("starting afresh", fresh) + ListSome("left unused", unused);
  if (!state.empty()) notices.push_back(path + " has other state than the job" + state);
  return notices;
}

std::map<std::string, Region> OwnRegions(const Manifest& manifest, const JobCompiler& compiler) {
  std::map<std::string, Region> regions;
  for (const auto& [name, variable] : compiler.variables()) {
    std::optional<Region> region = compiler.RegionOf(name, compiler.rank());
    if (region && Holds(manifest, name, variable)) regions[name] = *std::move(region);
  }
  return regions;
}

absl::Status CheckOwnFiles(const std::string& path, const Manifest& manifest, const Cluster& cluster) {
  for (int index = 0; const auto& [number, file] : manifest.files) {
    if (index++ % cluster.size() == cluster.rank()) RETURN_IF_ERROR(CheckContent(path, number, file));
  }
  return absl::OkStatus();
}

// Rank 0's view of the folder counts for all.
absl::StatusOr<std::vector<std::string>> ListForAll(const Archive& archive, const Cluster& cluster) {
  const absl::StatusOr<std::vector<std::string>> names =
      cluster.rank() == 0 ? archive.List() : std::vector<std::string>();
  RETURN_IF_ERROR(cluster.Agree(names.status()));
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGather(absl::StrJoin(*names, "/")));
  return std::vector<std::string>(absl::StrSplit(all[0], '/', absl::SkipEmpty()));
}

}  // namespace

absl::StatusOr<std::optional<Loaded>> LoadNewest(const std::string& folder, const JobCompiler& compiler,
                                                 const Cluster& cluster) {
  const Archive archive(folder);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListForAll(archive, cluster));
  if (names.empty()) return std::nullopt;
  Loaded loaded;
  for (const std::string& name : names) {
    const std::string path = archive.PathOf(name);
    const absl::StatusOr<Manifest> manifest = ReadManifest(path);
    absl::Status whole = cluster.Agree(manifest.status());
    // Going back to an older one would lose, in silence, steps that another job or release can use.
    if (absl::IsUnimplemented(whole)) return Invalid(whole.message());
    if (whole.ok()) {
      RETURN_IF_ERROR(cluster.Agree(CheckFit(path, *manifest, compiler)));
      whole = cluster.Agree(CheckOwnFiles(path, *manifest, cluster));
    }
    if (whole.ok()) {
      absl::StatusOr<Reader> reader = Reader::Open(path, *manifest, OwnRegions(*manifest, compiler));
      // Its checksums hold, so a failure here is no damage either.
      RETURN_IF_ERROR(cluster.Agree(reader.status()));
      loaded.checkpoint = {path, manifest->step, manifest->notes, std::move(loaded.checkpoint.skipped)};
      loaded.reader = *std::move(reader);
      loaded.notices = NoticesFor(path, *manifest, compiler);
      return loaded;
    }
    RETURN_IF_ERROR(cluster.status());
    loaded.damaged.push_back(path);
    loaded.checkpoint.skipped.push_back(absl::StrCat(path, ": ", whole.message()));
  }
  return Invalid(folder, " has no whole checkpoint; ", absl::StrJoin(loaded.checkpoint.skipped, "; "));
}

absl::Status ReadParts(Loaded& loaded, const JobCompiler& compiler,
                       const std::function<absl::Status(const std::string& name, const Tensor& part)>& take) {
  for (const auto& [name, variable] : compiler.variables()) {
    if (!compiler.RegionOf(name, compiler.rank())) continue;
    Tensor part;
    if (loaded.reader.Has(name)) {
      ASSIGN_OR_RETURN(part, loaded.reader.Read(name));
    } else if (name.starts_with(kStatePrefix)) {
      continue;  // The caller resets it.
    } else if (FindOptional(name, compiler.variables())->counts_steps) {
      const std::string steps = PrefixOf(name, compiler.variables()) + "step";
      ASSIGN_OR_RETURN(part, loaded.reader.Has(steps) ? loaded.reader.Read(steps)
                                                      : Tensor::Of<int64_t>({}, {loaded.checkpoint.step}));
    } else {
      part = Tensor::Of<double>({}, {variable.initializer.offset}).Cast(variable.type.dtype);
    }
    RETURN_IF_ERROR(take(name, part));
  }
  return absl::OkStatus();
}

}  // namespace sluice::checkpoint

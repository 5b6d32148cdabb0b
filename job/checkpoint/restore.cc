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
constexpr OptionalState kOptionalState[] = {
    {"optimizer/draws", true}, {kUpdates, true}, {kLossScale, false}, {"optimizer/good_steps", false}};

const OptionalState* FindOptional(std::string_view name) {
  const OptionalState* found = std::ranges::find(kOptionalState, name, &OptionalState::name);
  return found == std::end(kOptionalState) ? nullptr : found;
}

// "exp_avg and exp_avg_sq", from names such as "optimizer/exp_avg/fc.weight".
template <typename Variables>
std::string OptimizerStateOf(const Variables& variables) {
  std::set<std::string_view> kinds;
  for (const auto& [name, variable] : variables) {
    std::string_view rest = name;
    if (absl::ConsumePrefix(&rest, kOptimizerPrefix) && rest.find('/') != std::string_view::npos &&
        !name.starts_with(kStatePrefix))
      kinds.insert(rest.substr(0, rest.find('/')));
  }
  return kinds.empty() ? "nothing" : absl::StrJoin(kinds, " and ");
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
    if (saved == manifest.variables.end()) {
      if (FindOptional(name) == nullptr && !name.starts_with(kStatePrefix)) missing.push_back(name);
    } else if (saved->second.type != variable.type) {
      misshapen.push_back(absl::StrCat(name, " was saved as ", ToString(saved->second.type), " but is now ",
                                       ToString(variable.type)));
    }
  }
  // A job that does not train just takes the weights.
  const bool wanted = !of_optimizer || compiler.variables().contains(kStepVariable);
  for (const auto& [name, variable] : manifest.variables) {
    if (wanted && name.starts_with(kOptimizerPrefix) == of_optimizer &&
        !compiler.variables().contains(name) && FindOptional(name) == nullptr) {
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
  if (saved == wanted) return Invalid(path, " does not fit the job, which trains other parameters", state);
  return Invalid(path, " does not fit the job's optimizer, which keeps ", wanted,
                 " for each parameter; the checkpoint has ", saved);
}

std::vector<std::string> NoticesFor(const std::string& path, const Manifest& manifest,
                                    const JobCompiler& compiler) {
  const bool scaled = compiler.variables().contains(kLossScale);
  if (scaled == manifest.variables.contains(kLossScale) || !compiler.variables().contains(kStepVariable))
    return {};
  return {path + (scaled
                      ? " was not trained in f16, so the loss scale starts afresh"
                      : " was trained in f16; its loss scale is dropped, and the steps that it skipped now "
                        "count as updates")};
}

std::map<std::string, Region> OwnRegions(const Manifest& manifest, const JobCompiler& compiler) {
  std::map<std::string, Region> regions;
  for (const auto& [name, variable] : compiler.variables()) {
    std::optional<Region> region = compiler.RegionOf(name, compiler.rank());
    if (region && manifest.variables.contains(name)) regions[name] = *std::move(region);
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
    } else if (FindOptional(name)->counts_steps) {
      part = Tensor::Of<int64_t>({}, {loaded.checkpoint.step});
    } else {
      part = Tensor::Of<double>({}, {variable.initializer.offset}).Cast(variable.type.dtype);
    }
    RETURN_IF_ERROR(take(name, part));
  }
  return absl::OkStatus();
}

}  // namespace sluice::checkpoint

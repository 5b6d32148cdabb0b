#include "job/runner/agreement.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/planner/layouts.h"
#include "job/ranks/cluster_state.h"
#include "kernels/cuda/switches.h"
#include "scheduler/check/conversation.h"

namespace sluice {
namespace {

std::string Describe(const Strategy& strategy, Precision precision) {
  constexpr std::string_view kPrecisions[] = {"f32", "tf32", "bf16", "f16"};
  return absl::StrCat("the layout ", ToString(strategy), "\nthe precision ",
                      kPrecisions[static_cast<size_t>(precision)]);
}

// `rule` begins the error.
absl::Status CheckSameFacts(const Cluster& cluster, Peers::Channel channel, std::string_view rule,
                            const std::vector<std::string>& facts) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGatherOn(channel, absl::StrJoin(facts, "\n")));
  const std::vector<std::string_view> first = absl::StrSplit(all[0], '\n');
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const std::vector<std::string_view> other = absl::StrSplit(all[rank], '\n');
    const auto [a, b] = std::ranges::mismatch(first, other);
    if (a == first.end() || b == other.end()) continue;
    return Invalid(rule, ", but rank 0 has ", *a, " and rank ", rank, " has ", *b);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRanksMatch(const Cluster& cluster, const JobSpec& spec, const Target& target,
                             const Strategy& strategy, const std::vector<StepKind>& kinds,
                             const std::vector<CompiledStep>& steps) {
  if (cluster.size() == 1) return absl::OkStatus();
  const std::string& device = target.properties().name;
  std::vector<std::string> facts{"the device " + device,
                                 device == "cuda" ? cuda::DescribeSwitches() : "",
                                 absl::StrCat("the seed ", spec.seed),
                                 Describe(strategy, spec.precision),
                                 spec.deterministic ? "deterministic: true" : "deterministic: false",
                                 absl::StrCat(kinds.size(), " plans")};
  for (size_t i = 0; i < kinds.size(); ++i) {
    facts.push_back(ToString(kinds[i]));
    facts.push_back(absl::StrCat("a model and optimizer with the hash ", absl::Hex(steps[i].graph_hash)));
  }
  RETURN_IF_ERROR(CheckSameFacts(cluster, Peers::Channel::kMain, "all ranks must run one job", facts));
  for (const CompiledStep& step : steps) {
    ASSIGN_OR_RETURN(const std::vector<std::string> digests,
                     StateOf(cluster).peers->AllGather(DigestOf(ConversationOf(step.plan))));
    RETURN_IF_ERROR(CheckDigests(digests));
  }
  return absl::OkStatus();
}

absl::Status CheckSameKind(const Cluster& cluster, const absl::StatusOr<StepKind>& kind, bool compiled) {
  return CheckSameFacts(
      cluster, Peers::Channel::kLoading, "all ranks must take the same step",
      {kind.ok() ? ToString(*kind) : absl::StrCat("the error \"", kind.status().message(), "\""),
       compiled ? "inputs that it has a plan for" : "inputs that need a new plan"});
}

absl::Status CheckSameShared(const Cluster& cluster, const std::vector<Port>& inputs,
                             std::span<void* const> buffers) {
  std::vector<std::string> facts;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Port& port = inputs[i % inputs.size()];
    if (port.batched) continue;
    const std::string_view bytes(static_cast<const char*>(buffers[i]), port.type.bytes());
    facts.push_back(
        absl::StrCat("\"", port.name, "\" with the hash ", absl::Hex(std::hash<std::string_view>()(bytes))));
  }
  return CheckSameFacts(cluster, Peers::Channel::kLoading, "an input that ranks share must be equal on all",
                        facts);
}

}  // namespace sluice

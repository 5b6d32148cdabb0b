// The memory that a rank needs to write weights and checkpoints.
#include <algorithm>

#include "core/base/status.h"
#include "job/compile/job_compiler.h"

namespace sluice {
namespace {

// Of the part of a variable that a rank keeps, if its stage has it.
std::optional<int64_t> OwnBytes(const JobCompiler& compiler, const std::string& name) {
  const std::optional<checkpoint::Region> region = compiler.RegionOf(name, compiler.rank());
  if (!region) return std::nullopt;
  return ElementCount(checkpoint::ShapeOf(*region)) * SizeOf(compiler.variables().at(name).type.dtype);
}

}  // namespace

std::vector<std::vector<std::string>> JobCompiler::RoundsOfGathering(WeightSet set,
                                                                     const std::string& pattern) const {
  constexpr int64_t kMostRoundBytes = int64_t{16} << 20;
  std::map<std::string, TensorType> spread;
  for (const auto& [weight, name] : WeightVariables(set, pattern)) {
    if (!IsWholeOnAllRanks(name)) spread[name] = variables_.at(name).type;
  }
  // The largest weight needs that much room in any case.
  int64_t room = 0;
  for (const auto& [name, type] : spread) room = std::max(room, std::min(type.bytes(), kMostRoundBytes));
  std::vector<std::vector<std::string>> rounds;
  int64_t bytes = 0;
  for (const auto& [name, type] : spread) {
    bytes += type.bytes();
    if (rounds.empty() || bytes > room) {
      rounds.emplace_back();
      bytes = type.bytes();
    }
    rounds.back().push_back(name);
  }
  return rounds;
}

absl::StatusOr<int64_t> JobCompiler::BytesForSaving() const {
  if (!spec_->saves_weights) return 0;
  // One tensor at a time passes through the host's memory, as it is stored and then row-major.
  int64_t passing = 0;
  for (const auto& [name, variable] : variables_)
    passing = std::max(passing, 2 * OwnBytes(*this, name).value_or(0));
  if (target_->properties().separate_memory) passing = 0;

  std::vector<std::vector<std::string>> rounds = RoundsOfGathering(WeightSet::kCurrent);
  std::ranges::move(RoundsOfGathering(WeightSet::kAverage), std::back_inserter(rounds));
  if (rounds.empty()) return passing;
  const auto bytes_of = [&](const std::vector<std::string>& round) {
    int64_t bytes = 0;
    for (const std::string& name : round) bytes += variables_.at(name).type.bytes();
    return bytes;
  };
  // Gathering has the arena to itself, and may make it grow.
  ASSIGN_OR_RETURN(const Plan gather, CompileGather(*std::ranges::max_element(rounds, {}, bytes_of)));
  return std::max(passing, gather.arena_bytes() - memory_.arena);
}

std::optional<int64_t> JobCompiler::RoomForCopy(std::optional<int64_t> available) const {
  if (target_->properties().separate_memory) return 0;
  int64_t of_stage = 0;
  int64_t largest = 0;
  for (const auto& [name, variable] : variables_) {
    const std::optional<int64_t> own = OwnBytes(*this, name);
    if (own) of_stage += RoundUp(variable.type.bytes(), kBufferAlignment);
    largest = std::max(largest, own.value_or(0));
  }
  // A stage's ranks take equal shares, to within one tensor.
  const int64_t share = std::min(memory_.variables, of_stage / strategy_.data / strategy_.tensor + largest);
  for (const std::optional<int64_t> limit : {spec_->memory_limit, available}) {
    if (limit && memory_.total() + share > *limit) return std::nullopt;
  }
  return share;
}

}  // namespace sluice

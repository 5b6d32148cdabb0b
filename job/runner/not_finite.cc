// Program::FindNotFinite: a step in which the host looks at every value.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "actor/host_link.h"
#include "core/base/status.h"
#include "job/checkpoint/manifest.h"
#include "job/ranks/cluster_state.h"
#include "job/runner/runner.h"
#include "scheduler/cost/report.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

constexpr int64_t kStagingBytes = int64_t{1} << 20;

// Where a value that is not finite began. The least is the best explanation.
struct Source {
  enum Kind : uint8_t {
    kFault,
    kMinusInfinity,  // Masks hold these on purpose.
    kOtherRank,      // Or a sum over ranks overflowed.
  };
  Kind kind = kFault;
  int64_t order = 0;
  std::string text;

  auto operator<=>(const Source&) const = default;
};

void KeepBest(std::optional<Source>& best, const std::optional<Source>& other) {
  if (other && (!best || *other < *best)) best = other;
}

// In f16, the op that decides whether to skip the update: it reads the loss scale, and either gives its
// verdict or is fused with the updates that follow it.
bool IsOverflowCheck(const Operation& operation) {
  const auto is_scale = [&](const plan::Operand& input) {
    const Buffer& buffer = operation.plan.buffers(input.buffer());
    return buffer.space() == Buffer::VARIABLE &&
           operation.plan.variables(static_cast<int>(buffer.offset())).name() == checkpoint::kLossScale;
  };
  const auto is_verdict = [&](const plan::Operand& output) {
    return TypeOf(output).dtype == DType::kBool ||
           operation.plan.buffers(output.buffer()).space() == Buffer::VARIABLE;
  };
  return std::ranges::any_of(operation.instruction.inputs(), is_scale) &&
         std::ranges::any_of(operation.instruction.outputs(), is_verdict);
}

// Follows values that are not finite from op to op, since only those that reach an output, a variable or the
// overflow check do harm.
class Inspector {
 public:
  Inspector(Cluster cluster, Memory staging, std::unique_ptr<Event> copied)
      : cluster_(std::move(cluster)), staging_(std::move(staging)), copied_(std::move(copied)) {}

  absl::Status Inspect(const Operation& operation, absl::FunctionRef<absl::Status()> perform) {
    ASSIGN_OR_RETURN(const std::optional<Source> inherited, Before(operation));
    RETURN_IF_ERROR(perform());
    return After(operation, inherited);
  }

  // The rest is for after the step.
  bool harmed() const { return harmed_; }
  const std::optional<Source>& source() const { return source_; }

  absl::Status UndoUpdate(Device& device) const {
    ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device.CreateStream());
    HostLink link(device, *stream);
    for (const auto& [address, bytes] : variables_)
      RETURN_IF_ERROR(link.Upload(address, bytes.data(), std::ssize(bytes)));
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::optional<Source>> Before(const Operation& operation) {
    const std::lock_guard lock(mutex_);
    const Instruction& instruction = operation.instruction;
    std::optional<Source> inherited;
    for (int i = 0; i < instruction.inputs_size(); ++i) {
      const plan::Operand& input = instruction.inputs(i);
      const Buffer& buffer = operation.plan.buffers(input.buffer());
      const auto [known, is_new] = sources_.try_emplace(input.buffer());
      if (is_new && (buffer.space() == Buffer::VARIABLE || buffer.space() == Buffer::CONSTANT)) {
        ASSIGN_OR_RETURN(const double value, Scan(operation.stream, operation.inputs[i], TypeOf(input)));
        const std::string name = buffer.space() == Buffer::CONSTANT
                                     ? "a constant"
                                     : operation.plan.variables(static_cast<int>(buffer.offset())).name();
        known->second = Found(value, absl::StrCat(name, ", which ", Describe(instruction), " reads, holds "));
      }
      KeepBest(inherited, known->second);
    }
    // What leaves for another rank may do its harm there.
    if (IsCollective(instruction)) KeepBest(source_, inherited);
    if (instruction.kind() == Instruction::CONSUME || IsOverflowCheck(operation)) NoteHarm(inherited);

    for (int i = 0; i < instruction.outputs_size(); ++i) {
      const Buffer& buffer = operation.plan.buffers(instruction.outputs(i).buffer());
      if (buffer.space() != Buffer::VARIABLE || variables_.contains(operation.outputs[i])) continue;
      std::string& bytes = variables_[operation.outputs[i]];
      RETURN_IF_ERROR(Read(operation.stream, operation.outputs[i], buffer.bytes(),
                           [&](char* piece, int64_t size) { bytes.append(piece, size); }));
    }
    return inherited;
  }

  absl::Status After(const Operation& operation, const std::optional<Source>& inherited) {
    const std::lock_guard lock(mutex_);
    const Instruction& instruction = operation.instruction;
    for (int i = 0; i < instruction.outputs_size(); ++i) {
      const plan::Operand& output = instruction.outputs(i);
      ASSIGN_OR_RETURN(const double value, Scan(operation.stream, operation.outputs[i], TypeOf(output)));
      std::optional<Source>& source = sources_[output.buffer()];
      source.reset();
      if (std::isfinite(value)) continue;
      const Buffer& buffer = operation.plan.buffers(output.buffer());
      const bool updates = buffer.space() == Buffer::VARIABLE;
      if (inherited) {
        source = inherited;
      } else if (instruction.kind() == Instruction::LOAD) {
        const std::string& name = operation.plan.inputs(i % operation.plan.inputs_size());
        source = Found(value, absl::StrCat("the batch's \"", name, "\" holds "));
      } else {
        source = Found(value, absl::StrCat(updates ? "the update by " : "", Describe(instruction), " gave "));
        if (IsCollective(instruction)) source->kind = Source::kOtherRank;
      }
      if (updates) NoteHarm(source);
    }
    return absl::OkStatus();
  }

  void NoteHarm(const std::optional<Source>& source) {
    harmed_ = harmed_ || source.has_value();
    KeepBest(source_, source);
  }

  static std::string Describe(const Instruction& instruction) {
    return absl::StrCat("the op ", NameOf(instruction), " at ", instruction.origin());
  }

  std::optional<Source> Found(double value, const std::string& sentence) {
    if (std::isfinite(value)) return std::nullopt;
    return Source{value < 0 ? Source::kMinusInfinity : Source::kFault, found_++,
                  absl::StrCat(sentence, std::isnan(value) ? "NaN"
                                         : value < 0       ? "-inf"
                                                           : "inf")};
  }

  // Gives NaN, else inf, else -inf, if there is one, and otherwise 0.
  absl::StatusOr<double> Scan(Stream* stream, const void* address, const TensorType& type) {
    double worst = 0;
    if (!IsFloat(type.dtype)) return worst;
    RETURN_IF_ERROR(Read(stream, address, type.bytes(), [&](char* piece, int64_t size) {
      const Tensor values =
          Tensor(type.dtype, {size / SizeOf(type.dtype)}, {std::shared_ptr<void>(), piece}).Cast(DType::kF64);
      for (const double value : values.values<double>()) {
        if (std::isnan(value) || (std::isinf(value) && worst <= 0)) worst = value;
      }
    }));
    return worst;
  }

  absl::Status Read(Stream* stream, const void* address, int64_t bytes,
                    absl::FunctionRef<void(char* piece, int64_t size)> visit) {
    for (int64_t done = 0; done < bytes; done += kStagingBytes) {
      const int64_t size = std::min(kStagingBytes, bytes - done);
      RETURN_IF_ERROR(Stage(stream, static_cast<const char*>(address) + done, size));
      visit(static_cast<char*>(staging_.get()), size);
    }
    return absl::OkStatus();
  }

  absl::Status Stage(Stream* stream, const void* address, int64_t bytes) {
    if (stream == nullptr) {
      std::memcpy(staging_.get(), address, bytes);
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(stream->Copy(staging_.get(), address, bytes));
    RETURN_IF_ERROR(stream->Record(*copied_));
    // Synchronize would wait for ever behind a collective whose peer has died.
    while (true) {
      ASSIGN_OR_RETURN(const bool done, copied_->Done());
      if (done) return absl::OkStatus();
      RETURN_IF_ERROR(cluster_.status());
      std::this_thread::yield();
    }
  }

  Cluster cluster_;
  std::mutex mutex_;
  Memory staging_;
  std::unique_ptr<Event> copied_;
  std::map<int, std::optional<Source>> sources_;  // For each buffer that was looked at.
  std::map<void*, std::string> variables_;        // As they were before the step.
  int64_t found_ = 0;
  bool harmed_ = false;
  std::optional<Source> source_;
};

// A rank's finding is a letter for whether there was harm, then any source: its kind and its text.
absl::StatusOr<std::optional<std::string>> Compare(const Inspector& own, const Cluster& cluster) {
  std::string finding = own.harmed() ? "y" : "n";
  if (own.source()) absl::StrAppend(&finding, static_cast<int>(own.source()->kind), own.source()->text);
  ASSIGN_OR_RETURN(const std::vector<std::string> all, StateOf(cluster).peers->AllGather(finding));
  if (std::ranges::none_of(all, [](const std::string& each) { return each.starts_with('y'); }))
    return std::nullopt;
  const auto best = std::ranges::min_element(
      all, {}, [](const std::string& each) { return each.size() > 1 ? each[1] : 'z'; });
  return absl::StrCat(best->substr(2), all.size() > 1 ? absl::StrCat(" on rank ", best - all.begin()) : "");
}

}  // namespace

absl::StatusOr<std::optional<std::string>> Program::FindNotFinite(StepRequest request) {
  RETURN_IF_ERROR(Wait());
  RETURN_IF_ERROR(runner_->Find({request.mode, request.batch, request.entry, request.shapes}).status());
  const Cluster& cluster = runner_->cluster();
  Device& device = runner_->device();
  // After a failure, lanes may still be using it when this returns.
  std::shared_ptr<Inspector> inspector;
  const auto prepare = [&]() -> absl::Status {
    RETURN_IF_ERROR(device.AttachThread());
    ASSIGN_OR_RETURN(Memory staging, device.Allocate(kStagingBytes, MemoryKind::kHost));
    ASSIGN_OR_RETURN(std::unique_ptr<Event> copied, device.CreateEvent(false));
    inspector = std::make_shared<Inspector>(cluster, std::move(staging), std::move(copied));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(cluster.Agree(prepare()));
  const auto inspect = [inspector](const Operation& operation, absl::FunctionRef<absl::Status()> perform) {
    return inspector->Inspect(operation, perform);
  };
  RETURN_IF_ERROR(runner_->Submit(std::move(request), {.inspect = inspect}));
  RETURN_IF_ERROR(Wait());
  RETURN_IF_ERROR(cluster.Agree(inspector->UndoUpdate(device)));
  return Compare(*inspector, cluster);
}

}  // namespace sluice

#include "actor/variable_store.h"

#include <glog/logging.h>

#include <algorithm>

#include "core/base/status.h"

namespace sluice {

using plan::Buffer;

absl::StatusOr<std::shared_ptr<VariableStore>> VariableStore::Create(Device& device) {
  RETURN_IF_ERROR(device.AttachThread());
  ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device.CreateStream());
  return std::shared_ptr<VariableStore>(new VariableStore(device, std::move(stream)));
}

absl::StatusOr<std::vector<std::shared_ptr<void>>> VariableStore::AllocateTogether(
    const std::vector<int64_t>& sizes) {
  std::vector<std::shared_ptr<void>> pieces;
  if (sizes.empty()) return pieces;
  int64_t total = 0;
  for (const int64_t bytes : sizes) total += RoundUp(bytes, kBufferAlignment);
  ASSIGN_OR_RETURN(const std::shared_ptr<void> slab, device_.Allocate(total, MemoryKind::kDevice));
  auto* next = static_cast<char*>(slab.get());
  for (const int64_t bytes : sizes) {
    pieces.emplace_back(slab, next);
    next += RoundUp(bytes, kBufferAlignment);
  }
  return pieces;
}

absl::Status VariableStore::PlaceVariables(ResidentPlan& resident) {
  const Plan& plan = resident.plan;
  std::vector<const plan::Variable*> added;
  std::vector<int64_t> sizes;
  for (const plan::Variable& variable : plan.variables()) {
    if (variables_.contains(variable.name())) continue;
    added.push_back(&variable);
    sizes.push_back(TypeOf(variable.before()).bytes());
  }
  ASSIGN_OR_RETURN(const auto pieces, AllocateTogether(sizes));
  for (size_t i = 0; i < added.size(); ++i)
    variables_[added[i]->name()] = {TypeOf(added[i]->before()), pieces[i]};

  for (const plan::Variable& variable : plan.variables()) {
    Entry& entry = variables_.at(variable.name());
    CHECK(entry.type == TypeOf(variable.before())) << "plans disagree on " << variable.name();
    resident.stored[variable.before().buffer()] = entry.memory;
    if (!variable.has_after()) continue;
    resident.stored[variable.after()] = entry.memory;
    resident.changed.push_back(&entry.version);
  }
  for (const plan::Actor& actor : plan.once().actors()) {
    for (const plan::Instruction& instruction : actor.instructions()) {
      for (const plan::Operand& input : instruction.inputs()) {
        const Buffer& buffer = plan.buffers(input.buffer());
        if (buffer.space() == Buffer::VARIABLE)
          resident.folded.push_back(
              &variables_.at(plan.variables(static_cast<int>(buffer.offset())).name()).version);
      }
    }
  }
  return absl::OkStatus();
}

absl::Status VariableStore::PlaceConstants(ResidentPlan& resident) {
  const Plan& plan = resident.plan;
  // Held from here on, since another thread may drop the last plan that has one.
  std::map<uint64_t, std::shared_ptr<void>> known;
  for (const auto& [key, weak] : std::exchange(constants_, {})) {
    if (std::shared_ptr<void> memory = weak.lock(); memory.use_count() > 0)
      constants_[key] = known[key] = std::move(memory);
  }
  std::vector<int> added;
  std::vector<int64_t> sizes;
  for (int index = 0; index < plan.buffers_size(); ++index) {
    const Buffer& buffer = plan.buffers(index);
    if (buffer.space() != Buffer::CONSTANT) continue;
    if (buffer.key() != kUnsharedKey && !known.try_emplace(buffer.key()).second) continue;
    added.push_back(index);
    sizes.push_back(buffer.bytes());
  }
  ASSIGN_OR_RETURN(const auto pieces, AllocateTogether(sizes));
  for (size_t i = 0; i < added.size(); ++i) {
    const Buffer& buffer = plan.buffers(added[i]);
    if (buffer.has_literal())
      RETURN_IF_ERROR(link_.Upload(pieces[i].get(), buffer.literal().data(), sizes[i]));
    resident.stored[added[i]] = pieces[i];
    if (buffer.key() != kUnsharedKey) constants_[buffer.key()] = known[buffer.key()] = pieces[i];
  }
  for (int index = 0; index < plan.buffers_size(); ++index) {
    if (const uint64_t key = plan.buffers(index).key(); key != kUnsharedKey)
      resident.stored[index] = known.at(key);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<ResidentPlan>> VariableStore::Admit(Plan plan) {
  RETURN_IF_ERROR(device_.AttachThread());
  auto resident = std::make_shared<ResidentPlan>(std::move(plan));
  resident->stored.resize(resident->plan.buffers_size());
  RETURN_IF_ERROR(PlaceVariables(*resident));
  RETURN_IF_ERROR(PlaceConstants(*resident));
  return resident;
}

bool VariableStore::IsCurrent(const ResidentPlan& plan) const {
  const auto is_older = [&](const int64_t* version) { return *version <= plan.constants_version; };
  return plan.constants_version == version_ ||
         (is_older(&oldest_valid_) && std::ranges::all_of(plan.folded, is_older));
}

void VariableStore::NoteStep(ResidentPlan& plan) {
  // Such a step writes nothing here, so that many may run at once.
  if (plan.changed.empty() && IsCurrent(plan)) return;
  // A plan's constants never depend on the variables that it changes itself.
  plan.constants_version = ++version_;
  for (int64_t* version : plan.changed) *version = version_;
}

absl::StatusOr<Tensor> VariableStore::Read(const std::string& name) {
  const auto& [type, memory, version] = variables_.at(name);
  Tensor stored(type.dtype, type.shape);
  RETURN_IF_ERROR(link_.Download(stored.data(), memory.get(), type.bytes()));
  if (type.SameOrderAs(Layout())) return stored;
  Tensor plain(type.dtype, type.shape);
  Relayout(type, stored.data(), Layout(), plain.data());
  return plain;
}

absl::Status VariableStore::CopyOut(const std::vector<std::pair<std::string, void*>>& destinations) {
  RETURN_IF_ERROR(device_.AttachThread());
  for (const auto& [name, destination] : destinations) {
    const auto& [type, memory, version] = variables_.at(name);
    RETURN_IF_ERROR(stream_->Copy(destination, memory.get(), type.bytes()));
  }
  return stream_->Synchronize();
}

absl::Status VariableStore::Write(const std::string& name, const Tensor& tensor) {
  if (!variables_.contains(name)) return Failed("there was no memory for ", name);
  auto& [type, memory, version] = variables_.at(name);
  CHECK(tensor.dtype() == type.dtype && tensor.shape() == type.shape) << name;
  version = ++version_;
  if (type.SameOrderAs(Layout())) return link_.Upload(memory.get(), tensor.data(), type.bytes());
  const Tensor stored(type.dtype, type.shape);
  Relayout({type.dtype, type.shape}, tensor.data(), type.layout, stored.data());
  return link_.Upload(memory.get(), stored.data(), type.bytes());
}

}  // namespace sluice

#include "actor/variable_store.h"

#include <glog/logging.h>

#include "core/status.h"

namespace sluice {

absl::StatusOr<std::vector<void*>> VariableStore::Declare(const Plan& plan) {
  int64_t new_bytes = 0;
  for (const plan::Variable& variable : plan.variables()) {
    if (!entries_.contains(variable.name()))
      new_bytes += RoundUp(TypeOf(variable.before()).bytes(), kBufferAlignment);
  }
  ASSIGN_OR_RETURN(Memory slab, device_.Allocate(new_bytes, MemoryKind::kDevice));
  auto* next = static_cast<char*>(slabs_.emplace_back(std::move(slab)).get());

  std::vector<void*> addresses;
  for (const plan::Variable& variable : plan.variables()) {
    const TensorType type = TypeOf(variable.before());
    const auto [entry, is_new] = entries_.try_emplace(variable.name(), Entry{type, next});
    CHECK(entry->second.type == type) << "plans disagree on " << variable.name();
    if (is_new) next += RoundUp(type.bytes(), kBufferAlignment);
    addresses.push_back(entry->second.address);
  }
  return addresses;
}

absl::StatusOr<Tensor> VariableStore::Read(const std::string& name) const {
  const auto& [type, address] = entries_.at(name);
  Tensor stored(type.dtype, type.shape);
  RETURN_IF_ERROR(link_.Download(stored.data(), address, type.bytes()));
  if (type.SameOrderAs(Layout())) return stored;
  Tensor plain(type.dtype, type.shape);
  Relayout(type, stored.data(), Layout(), plain.data());
  return plain;
}

absl::Status VariableStore::Write(const std::string& name, const Tensor& tensor) {
  const auto& [type, address] = entries_.at(name);
  CHECK(tensor.dtype() == type.dtype && tensor.shape() == type.shape) << name;
  const Tensor stored(type.dtype, type.shape);
  Relayout({type.dtype, type.shape}, tensor.data(), type.layout, stored.data());
  MarkChanged();
  return link_.Upload(address, stored.data(), type.bytes());
}

}  // namespace sluice

#include "kernels/cuda/runtime/ops.h"

#include <map>

namespace sluice::cuda {
namespace {

std::map<const OpDef*, Preparer>& Preparers() {
  static std::map<const OpDef*, Preparer> preparers;
  return preparers;
}

}  // namespace

KernelEntry::KernelEntry(const OpDef& op, Preparer prepare) { Preparers().emplace(&op, prepare); }

Preparer KernelEntry::Find(const OpDef& op) {
  return Preparers().contains(&op) ? Preparers().at(&op) : nullptr;
}

}  // namespace sluice::cuda

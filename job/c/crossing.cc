#include "job/c/crossing.h"

#include <omp.h>

#include <algorithm>
#include <span>

#include "absl/cleanup/cleanup.h"
#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "job/dlpack.h"
#include "job/ranks/cluster_state.h"

struct sluice_error {  // NOLINT(readability-identifier-naming)
  std::string message;
  bool invalid = false;
};

namespace sluice::c {
namespace {

// For when there is no room for another.
sluice_error out_of_memory{"out of memory"};

struct GivenTensors : sluice_tensors {
  ~GivenTensors() {
    for (DLManagedTensorVersioned* loan : loans) loan->deleter(loan);
  }

  Tensors tensors;
  std::vector<DLManagedTensorVersioned*> loans;
  std::vector<sluice_tensor> list;
};

absl::Status Broadcast(const Tensors& tensors) {
  constexpr int64_t kPieceBytes = 16 << 20;
  ASSIGN_OR_RETURN(const Cluster cluster, ClusterOf(SLUICE_ALL_RANKS));
  Peers& peers = *StateOf(cluster).peers;
  std::string types;
  absl::Status usable;
  for (const auto& [name, tensor] : tensors) {
    absl::StrAppend(&types, name, " ", NameOf(tensor.dtype()), ToString(tensor.shape()), "\n");
    usable.Update(CheckOnHost(name, tensor));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> all, peers.AllGather(cluster.rank() == 0 ? types : ""));
  if (all[0] != types)
    usable.Update(
        Invalid("rank ", cluster.rank(), "'s tensors differ from rank 0's in their names, types or shapes"));
  RETURN_IF_ERROR(cluster.Agree(usable));
  for (const auto& [name, tensor] : tensors) {
    for (int64_t offset = 0; cluster.size() > 1 && offset < tensor.bytes(); offset += kPieceBytes) {
      char* piece = static_cast<char*>(tensor.data()) + offset;
      const int64_t bytes = cluster.rank() == 0 ? std::min(kPieceBytes, tensor.bytes() - offset) : 0;
      ASSIGN_OR_RETURN(const std::vector<std::string> pieces, peers.AllGather(std::string(piece, bytes)));
      std::ranges::copy(pieces[0], piece);
    }
  }
  return absl::OkStatus();
}

}  // namespace

sluice_error* Guarded(Arguments required, absl::FunctionRef<absl::Status()> work) noexcept {
  // A tiny step runs on this thread, whose OpenMP may be the caller's too.
  const absl::Cleanup restore = [threads = omp_get_max_threads()] { omp_set_num_threads(threads); };
  try {
    try {
      const auto null = std::ranges::find(required, nullptr, &Arguments::value_type::second);
      const absl::Status status =
          null == required.end() ? work() : Invalid("the argument ", null->first, " is null");
      return status.ok() ? nullptr
                         : new sluice_error{std::string(status.message()), absl::IsInvalidArgument(status)};
    } catch (const std::exception& error) {
      return new sluice_error{error.what()};
    }
  } catch (...) {
    return &out_of_memory;
  }
}

absl::StatusOr<Tensors> Borrow(const sluice_tensors* tensors) {
  Tensors borrowed;
  if (tensors == nullptr) return borrowed;
  if (tensors->items == nullptr && tensors->count > 0)
    return Invalid("the list of ", tensors->count, " tensors is null");
  for (const sluice_tensor& item : std::span(tensors->items, tensors->count)) {
    if (item.name == nullptr || item.value == nullptr)
      return Invalid("tensor ", borrowed.size(), " has a null name or value");
    const absl::StatusOr<Tensor> tensor =
        FromDLPack(new DLManagedTensor{*item.value, nullptr, [](DLManagedTensor* self) { delete self; }});
    if (!tensor.ok()) return Annotate(absl::StrCat("\"", item.name, "\""), tensor.status());
    if (!borrowed.emplace(item.name, *tensor).second)
      return Invalid("the tensor \"", item.name, "\" is given twice");
  }
  return borrowed;
}

absl::Status Give(absl::StatusOr<Tensors> tensors, sluice_tensors** result) {
  auto given = std::make_unique<GivenTensors>();
  ASSIGN_OR_RETURN(given->tensors, std::move(tensors));
  for (const auto& [name, tensor] : given->tensors)
    given->list.push_back({name.c_str(), &given->loans.emplace_back(ToDLPack(tensor))->dl_tensor});
  given->count = given->list.size();
  given->items = given->list.data();
  *result = given.release();
  return absl::OkStatus();
}

absl::StatusOr<Cluster> ClusterOf(int ranks) {
  if (ranks == SLUICE_THIS_PROCESS) return Cluster();
  if (ranks != SLUICE_ALL_RANKS)
    return Invalid("ranks is ", ranks, ", but must be SLUICE_ALL_RANKS or SLUICE_THIS_PROCESS");
  Cluster cluster = Cluster::FromEnvironment();
  RETURN_IF_ERROR(cluster.status());
  return cluster;
}

}  // namespace sluice::c

const char* sluice_error_message(const sluice_error* error) {
  return error == nullptr ? "" : error->message.c_str();
}
int sluice_error_is_invalid(const sluice_error* error) { return error != nullptr && error->invalid ? 1 : 0; }

void sluice_error_free(sluice_error* error) {
  if (error != &sluice::c::out_of_memory) delete error;
}

void sluice_tensors_free(sluice_tensors* tensors) { delete static_cast<sluice::c::GivenTensors*>(tensors); }

sluice_error* sluice_rank(int* rank, int* ranks) {
  return sluice::c::Guarded({{"rank", rank}, {"ranks", ranks}}, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const sluice::Cluster cluster, sluice::c::ClusterOf(SLUICE_ALL_RANKS));
    *rank = cluster.rank();
    *ranks = cluster.size();
    return absl::OkStatus();
  });
}

sluice_error* sluice_broadcast(const sluice_tensors* tensors) {
  return sluice::c::Guarded({}, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const sluice::Tensors borrowed, sluice::c::Borrow(tensors));
    return sluice::c::Broadcast(borrowed);
  });
}

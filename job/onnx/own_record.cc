// Reads what sluice.export adds to a file. docs/python.md has the format.
#include <algorithm>
#include <ranges>

#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/onnx/operators.h"
#include "job/onnx/stored.h"
#include "nlohmann/json.hpp"

namespace sluice::onnx {
namespace {

constexpr int kRecordFormat = 1;
constexpr std::string_view kTrainingPrefix = "training/";

absl::Status CheckIsStored(const Network& network, const auto& names) {
  for (const std::string& name : names) {
    if (!network.initializers.contains(name))
      return Invalid("it lacks the initialiser \"", name,
                     "\", so it was changed after sluice.export wrote it");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<OwnRecord>> ReadOwnRecord(const file::Model& model) {
  const auto entry = std::ranges::find(model.metadata_props(), kOwnRecordKey, &file::Entry::key);
  if (entry == model.metadata_props().end()) return std::nullopt;
  try {
    const nlohmann::json json = nlohmann::json::parse(entry->value());
    if (const int format = json.at("format"); format != kRecordFormat)
      return Invalid("sluice.export wrote it in format ", format, ", but this release reads format ",
                     kRecordFormat);
    OwnRecord record;
    json.at("trained").get_to(record.trained);
    json.at("frozen").get_to(record.frozen);
    json.at("ties").get_to(record.ties);
    json.at("detached").get_to(record.detached);
    return record;
  } catch (const nlohmann::json::exception& error) {
    return Invalid("its metadata \"", kOwnRecordKey, "\" is damaged: ", error.what());
  }
}

absl::Status ApplyOwnRecord(const file::Model& model, Network& network) {
  OwnRecord& record = *network.own;
  for (FileNode& node : network.nodes) {
    if (node.type != "Identity" || !record.detached.contains(node.outputs[0])) continue;
    node.type = "sluice.Detach";
    node.op = FindOperator(node.type);
  }
  for (const file::Training& training : model.training_info()) {
    std::set<std::string> updated;
    for (const file::Entry& binding : training.update_binding())
      updated.insert(record.updates[binding.key()] = binding.value());
    for (file::Port port : training.algorithm().output()) {
      if (updated.contains(port.name())) continue;
      const std::string name(absl::StripPrefix(port.name(), kTrainingPrefix));
      record.outputs[name] = port.name();
      if (std::ranges::count(network.outputs, name, &OnnxModel::Port::name) > 0) continue;
      record.training_only.insert(name);
      port.set_name(name);
      RETURN_IF_ERROR(ReadPort(port, network.outputs));
    }
  }
  RETURN_IF_ERROR(CheckIsStored(network, record.trained));
  RETURN_IF_ERROR(CheckIsStored(network, record.frozen));
  RETURN_IF_ERROR(CheckIsStored(network, std::views::values(record.ties)));
  return CheckIsStored(network, std::views::keys(record.updates));
}

}  // namespace sluice::onnx

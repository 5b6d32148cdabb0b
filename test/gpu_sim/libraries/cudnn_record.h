// Our copy of what each of cuDNN's descriptors was given.
#pragma once

#include <cudnn_graph.h>

#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace sluice::gpu_sim {

struct Record {
  // Guarded by the machine's lock.
  static std::map<cudnnBackendDescriptor_t, Record>& All() {
    static auto* const all = new std::map<cudnnBackendDescriptor_t, Record>;
    return *all;
  }

  template <typename T>
  std::vector<T> Values(cudnnBackendAttributeName_t name) const {
    const std::string& bytes = attributes.at(name);
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void*>(values.data()), bytes.data(), bytes.size());
    return values;
  }
  template <typename T>
  T Value(cudnnBackendAttributeName_t name) const {
    return Values<T>(name).at(0);
  }
  bool Flag(cudnnBackendAttributeName_t name) const {
    return attributes.contains(name) && Value<char>(name) != 0;
  }
  const Record& Child(cudnnBackendAttributeName_t name) const { return *children.at(name).at(0); }

  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, std::string> attributes;
  // Copies, since a caller may destroy a descriptor once another has taken it.
  std::map<cudnnBackendAttributeName_t, std::vector<std::shared_ptr<const Record>>> children;
  // Of an engine configuration, or of its plan.
  struct Choice {
    std::shared_ptr<const Record> graph;
    int64_t place = 0;  // Among the heuristics' results.
    std::vector<cudnnBackendNumericalNote_t> notes;
  } choice;
};

}  // namespace sluice::gpu_sim

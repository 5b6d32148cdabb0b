// One target for each of the engine's parsers.
#pragma once

#include <string_view>

#include "test/fuzz/fuzzer.h"

namespace sluice::fuzz {

// `root` is the project's folder, in which some find their seeds.
Target JobFileTarget(const std::string& root);
Target SafetensorsTarget(const std::string& root);
Target ShardIndexTarget(const std::string& root);
Target ModelConfigTarget(const std::string& root);
Target NpyTarget(const std::string& root);
Target IdxTarget(const std::string& root);
Target TokensTarget(const std::string& root);
Target TokenizerTarget(const std::string& root);
Target ImageTarget(const std::string& root);
Target TarTarget(const std::string& root);
Target BracesTarget(const std::string& root);
Target OnnxTarget(const std::string& root);
Target ManifestTarget(const std::string& root);
Target ControlTarget(const std::string& root);
Target TemplateTarget(const std::string& root);
Target TextLinesTarget(const std::string& root);

struct NamedTarget {
  std::string_view name;
  Target (*make)(const std::string& root);
  int64_t inputs_in_test;
};

inline constexpr NamedTarget kTargets[] = {
    {"job_file", JobFileTarget, 500},
    {"safetensors", SafetensorsTarget, 1000},
    {"shard_index", ShardIndexTarget, 500},
    {"idx", IdxTarget, 500},
    {"tokens", TokensTarget, 300},
    {"onnx", OnnxTarget, 500},
    {"manifest", ManifestTarget, 3000},
    {"control", ControlTarget, 3000},
    {"image", ImageTarget, 1000},
    {"tar", TarTarget, 1000},
    {"braces", BracesTarget, 300},
    {"tokenizer", TokenizerTarget, 1000},
    {"template", TemplateTarget, 3000},
    {"text_lines", TextLinesTarget, 300},
    {"npy", NpyTarget, 500},
    {"model_config", ModelConfigTarget, 500},
};

}  // namespace sluice::fuzz

// What `model.weights` says beside its numbers: in a Hugging Face model folder, or in a file that we saved.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/config/job_file.h"
#include "job/data/image/recipe.h"
#include "job/io/safetensors_file.h"
#include "nlohmann/json.hpp"

namespace sluice {

inline constexpr char kConfigFile[] = "config.json";

struct Pretrained {
  // Of `model.weights` or `model.config`. Reads no tensor. Refuses a config.json that describes another model
  // than `model` in a way that the tensors' shapes would not show.
  static absl::StatusOr<Pretrained> Open(const config::Model& model, JobFile::Use use);

  // Gives `keys` the mean and deviation that it lacks. With `all`, our own files give it the rest too.
  void FillIn(config::Image& keys, bool all) const;
  // A notice with the keys to set, if the weights were evaluated on other crops than `recipe` makes; or "".
  std::string DescribeOtherEvaluation(const image::Recipe& recipe) const;

  config::Model model;     // The job's, with the keys that it leaves to the weights.
  std::string path;        // For MappedWeights. Empty if the job has only a config.
  bool stands_in = false;  // It is a checkpoint, for a folder whose run has not finished.
  std::map<std::string, Shape> shapes;
  std::set<DType> float_types;
  std::filesystem::path folder;  // Of config.json, if there is one.
  nlohmann::json config;
  std::vector<std::string> class_names;
  bool has_tokenizer = false;  // Their folder has one, or a vocabulary that is not the 256 bytes.
  bool has_one_class = true;   // For each sample, unless config.json names another problem.
  // How their images were prepared for evaluation, as far as that is known.
  config::Image image;
  bool stretches = false;  // The whole image, to a square, which no key of `image` can say.
  bool saved_by_us = false;
};

// Null if there is no such file.
absl::StatusOr<nlohmann::json> ReadJson(const std::filesystem::path& path);

// What Pretrained::Open reads back.
void RecordClassNames(const std::vector<std::string>& names, Metadata& metadata);
void RecordPreprocessing(const image::Recipe& recipe, Metadata& metadata);

}  // namespace sluice

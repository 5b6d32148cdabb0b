// Generates text with a causal language model.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/chat.h"
#include "job/cluster.h"

namespace sluice {

// What is unset is as the folder's generation_config.json has it, and otherwise greedy. Setting top_k or
// top_p asks for sampling.
struct Sampling {
  std::optional<int64_t> max_tokens;  // 256, or as many as the model's context has room for.
  std::optional<double> temperature;  // 0 is greedy.
  std::optional<int64_t> top_k;       // 0 keeps all.
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  uint64_t seed = 0;
  bool stops = true;  // At a token that ends a text.
};

// For one thread at a time. On several ranks, which are all tensor parallel, all make the same calls.
class Generator {
 public:
  using Ids = std::vector<int32_t>;

  // `model` is a Hugging Face folder or a job file. The `overrides` are those of --set, as "device=cpu".
  static absl::StatusOr<Generator> Load(const std::string& model,
                                        const std::vector<std::string>& overrides = {},
                                        const Cluster& cluster = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  ~Generator();

  // The text that follows each prompt. `stream` gets it piece by piece. The model is compiled for up to 16
  // prompts at once, and again if a later call has another number of them or needs a longer cache.
  using Stream = std::function<void(size_t prompt, std::string_view text)>;
  absl::StatusOr<std::vector<std::string>> Generate(const std::vector<std::string>& prompts,
                                                    const Sampling& sampling = {},
                                                    const Stream& stream = nullptr);
  // The assistant's answer to each chat.
  absl::StatusOr<std::vector<std::string>> Answer(const std::vector<std::vector<ChatMessage>>& chats,
                                                  const Sampling& sampling = {},
                                                  const Stream& stream = nullptr);
  // The same without a tokenizer. The token that ends a text is left out.
  absl::StatusOr<std::vector<Ids>> Continue(
      const std::vector<Ids>& prompts, const Sampling& sampling = {},
      const std::function<void(size_t prompt, int32_t id)>& stream = nullptr);

 private:
  class Impl;
  friend absl::StatusOr<Generator> OpenGenerator(const struct JobOptions& job, const Cluster& cluster);
  explicit Generator(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice

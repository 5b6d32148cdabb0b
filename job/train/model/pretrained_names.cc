#include "job/train/model/pretrained_names.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <ranges>
#include <set>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"

namespace sluice {
namespace {

// The starts of names. # is a number, and so is $, which we count from 1 and they from 0. Rows that have one
// name of ours are its parts along axis 0, in order.
struct Rule {
  std::string_view ours;
  std::string_view theirs;
};

constexpr Rule kResNet[] = {
    {"conv1.", "resnet.embedder.embedder.convolution."},
    {"bn1.", "resnet.embedder.embedder.normalization."},
    {"layer$.#.conv$.", "resnet.encoder.stages.$.layers.#.layer.$.convolution."},
    {"layer$.#.bn$.", "resnet.encoder.stages.$.layers.#.layer.$.normalization."},
    {"layer$.#.downsample.0.", "resnet.encoder.stages.$.layers.#.shortcut.convolution."},
    {"layer$.#.downsample.1.", "resnet.encoder.stages.$.layers.#.shortcut.normalization."},
    {"fc.", "classifier.1."},
};

constexpr Rule kVit[] = {
    {"cls_token", "vit.embeddings.cls_token"},
    {"pos_embed", "vit.embeddings.position_embeddings"},
    {"patch_embed.proj.", "vit.embeddings.patch_embeddings.projection."},
    {"blocks.#.norm1.", "vit.encoder.layer.#.layernorm_before."},
    {"blocks.#.attn.qkv.", "vit.encoder.layer.#.attention.attention.query."},
    {"blocks.#.attn.qkv.", "vit.encoder.layer.#.attention.attention.key."},
    {"blocks.#.attn.qkv.", "vit.encoder.layer.#.attention.attention.value."},
    {"blocks.#.attn.proj.", "vit.encoder.layer.#.attention.output.dense."},
    {"blocks.#.norm2.", "vit.encoder.layer.#.layernorm_after."},
    {"blocks.#.mlp.fc1.", "vit.encoder.layer.#.intermediate.dense."},
    {"blocks.#.mlp.fc2.", "vit.encoder.layer.#.output.dense."},
    {"norm.", "vit.layernorm."},
    {"head.", "classifier."},
};

// transformers 5 has these in a state_dict, though it saves the above.
constexpr Rule kVitInMemory[] = {
    {"blocks.#.norm1.", "vit.layers.#.layernorm_before."},
    {"blocks.#.attn.qkv.", "vit.layers.#.attention.q_proj."},
    {"blocks.#.attn.qkv.", "vit.layers.#.attention.k_proj."},
    {"blocks.#.attn.qkv.", "vit.layers.#.attention.v_proj."},
    {"blocks.#.attn.proj.", "vit.layers.#.attention.o_proj."},
    {"blocks.#.norm2.", "vit.layers.#.layernorm_after."},
    {"blocks.#.mlp.", "vit.layers.#.mlp."},
};

constexpr char kGpt2Head[] = "lm_head.weight";
// Checkpoints hold these words.
constexpr char kBare[] = "bare";
constexpr char kBareWithHead[] = "bare with head";
constexpr char kAsSaved[] = "transformers";
constexpr char kInMemory[] = "transformers in memory";

std::vector<Rule> RulesOf(bool is_vit, const std::string& naming) {
  if (!is_vit) return {std::begin(kResNet), std::end(kResNet)};
  std::vector<Rule> rules(std::begin(kVit), std::end(kVit));
  if (naming != kInMemory) return rules;
  std::erase_if(rules, [](const Rule& rule) { return rule.ours.starts_with("blocks."); });
  rules.insert(rules.end(), std::begin(kVitInMemory), std::end(kVitInMemory));
  return rules;
}

bool IsNumber(char letter) { return letter == '#' || letter == '$'; }

std::optional<std::string> Rewrite(std::string_view name, std::string_view from, std::string_view to,
                                   int64_t shift) {
  std::vector<int64_t> numbers;
  for (const char letter : from) {
    if (!IsNumber(letter)) {
      if (!absl::ConsumePrefix(&name, {&letter, 1})) return std::nullopt;
      continue;
    }
    const std::string_view digits = name.substr(0, name.find_first_not_of("0123456789"));
    int number = 0;
    if (!absl::SimpleAtoi(digits, &number)) return std::nullopt;
    numbers.push_back(number + (letter == '$' ? shift : 0));
    name.remove_prefix(digits.size());
  }
  std::string rewritten;
  for (size_t next = 0; const char letter : to)
    rewritten += IsNumber(letter) ? absl::StrCat(numbers[next++]) : std::string(1, letter);
  return rewritten.append(name);
}

std::optional<std::string> OurName(const std::string& theirs, bool is_vit, const std::string& naming) {
  for (const Rule& rule : RulesOf(is_vit, naming)) {
    if (std::optional<std::string> ours = Rewrite(theirs, rule.theirs, rule.ours, 1)) return ours;
  }
  return std::nullopt;
}

absl::StatusOr<Tensor> Join(const Tensors& weights, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (!weights.contains(part)) return Invalid("the weights do not fit the model; ", part, " is missing");
  }
  const Tensor& first = weights.at(parts[0]);
  if (parts.size() == 1 || first.size() == 0 || first.shape().empty()) return first;
  Shape shape = first.shape();
  shape[0] *= std::ssize(parts);
  Tensor whole(first.dtype(), shape);
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    const Tensor part = weights.at(parts[i]).Cast(first.dtype());
    if (part.shape() != first.shape()) {
      return Invalid("the weights do not fit the model; ", parts[i], " is ", ToString(part.shape()), ", but ",
                     parts[0], " is ", ToString(first.shape()));
    }
    std::memcpy(static_cast<char*>(whole.data()) + i * part.bytes(), part.data(), part.bytes());
  }
  return whole;
}

Tensor PartOf(const Tensor& whole, int64_t index, int64_t parts) {
  if (parts == 1) return whole;
  Shape shape = whole.shape();
  shape[0] /= parts;
  Tensor part(whole.dtype(), shape);
  std::memcpy(part.data(), static_cast<const char*>(whole.data()) + index * part.bytes(), part.bytes());
  return part;
}

}  // namespace

std::string Unwrapped(const std::string& name) {
  std::string_view rest = name;
  while (absl::ConsumePrefix(&rest, "module.") || absl::ConsumePrefix(&rest, "_orig_mod.")) {
  }
  return std::string(rest);
}

bool IsTransformersName(const std::string& name) {
  const std::string plain = Unwrapped(name);
  return plain.starts_with("resnet.embedder.") || plain.starts_with("vit.embeddings.");
}

std::string TransformersNamingOf(const Tensors& loaded) {
  const auto names = std::views::keys(loaded);
  if (std::ranges::none_of(names, IsTransformersName)) return "";
  const auto in_memory = [](const std::string& name) { return Unwrapped(name).starts_with("vit.layers."); };
  return std::ranges::any_of(names, in_memory) ? kInMemory : kAsSaved;
}

std::vector<std::string> TransformersNames(const std::string& ours, bool is_vit, const std::string& naming) {
  std::vector<std::string> names;
  for (const Rule& rule : RulesOf(is_vit, naming)) {
    if (const std::optional<std::string> theirs = Rewrite(ours, rule.ours, rule.theirs, -1))
      names.push_back(*theirs);
  }
  return names;
}

absl::StatusOr<Tensors> FromTransformers(const Tensors& weights, bool is_vit, const std::string& naming) {
  Tensors theirs;
  for (const auto& [name, tensor] : weights) {
    if (!theirs.emplace(Unwrapped(name), tensor).second)
      return Invalid("the weights hold ", Unwrapped(name), " twice, with different prefixes");
  }
  Tensors ours;
  std::set<std::string> used;
  for (const auto& [name, tensor] : theirs) {
    if (used.contains(name)) continue;
    const std::optional<std::string> own = OurName(name, is_vit, naming);
    const std::vector<std::string> parts =
        own ? TransformersNames(*own, is_vit, naming) : std::vector<std::string>();
    if (std::ranges::count(parts, name) == 0 || theirs.contains(*own)) {
      ours[name] = tensor;
      continue;
    }
    ASSIGN_OR_RETURN(ours[*own], Join(theirs, parts));
    used.insert(parts.begin(), parts.end());
  }
  return ours;
}

Tensors ToTransformers(const Tensors& weights, bool is_vit, const std::string& naming) {
  Tensors theirs;
  for (const auto& [name, tensor] : weights) {
    const std::vector<std::string> parts = TransformersNames(name, is_vit, naming);
    if (parts.empty()) theirs[name] = tensor;
    for (int64_t i = 0; i < std::ssize(parts); ++i) theirs[parts[i]] = PartOf(tensor, i, std::ssize(parts));
  }
  return theirs;
}

std::string Gpt2NamingOf(const Tensors& loaded) {
  const auto came_with = [&](std::string_view end) {
    return std::ranges::any_of(loaded, [&](const auto& weight) { return weight.first.ends_with(end); });
  };
  if (came_with(absl::StrCat(kGpt2Body, "wpe.weight"))) return "";
  return came_with(kGpt2Head) ? kBareWithHead : kBare;
}

Tensors WithGpt2Names(const Tensors& weights, const std::string& naming) {
  const bool bare = !naming.empty();
  Tensors named;
  for (const auto& [name, tensor] : weights)
    named.emplace(bare ? absl::StripPrefix(name, kGpt2Body) : name, tensor);
  const auto table = weights.find(absl::StrCat(kGpt2Body, "wte.weight"));
  if (naming != kBare && table != weights.end()) named[kGpt2Head] = table->second;
  return named;
}

}  // namespace sluice

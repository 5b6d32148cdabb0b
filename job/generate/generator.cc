#include "job/generator.h"

#include <algorithm>
#include <filesystem>

#include "core/base/status.h"
#include "job/generate/cached_model.h"
#include "job/generate/open.h"
#include "job/generate/sampler.h"
#include "job/setup/model/decoder.h"
#include "job/tokenizer.h"

namespace sluice {
namespace {

constexpr size_t kMostPromptsAtOnce = 16;
constexpr int64_t kUsualNewTokens = 256;
constexpr int64_t kMostNewTokens = 1 << 24;

}  // namespace

class Generator::Impl {
 public:
  using IdStream = std::function<void(size_t prompt, int32_t id)>;

  Impl(JobOptions options, Cluster cluster) : options_(std::move(options)), cluster_(std::move(cluster)) {}

  absl::Status Open() {
    ASSIGN_OR_RETURN(file_, JobFile::Read(options_.path, options_.overrides, JobFile::Use::kInference));
    ASSIGN_OR_RETURN(model_, JobModel::Open(file_, JobFile::Use::kInference));
    const auto sets_seed = [](const std::string& key) { return key.starts_with("seed="); };
    if (model_->pretrained() != nullptr && std::ranges::any_of(options_.overrides, sets_seed))
      return Invalid("the key `seed` decides only random weights; for sampling, give --seed");
    const auto* decoder = dynamic_cast<const Decoder*>(&model_->family());
    if (decoder == nullptr)
      return file_.places.Blame(model_->key(), Invalid("only llama and gpt2 can generate"));
    context_ = decoder->context();
    if (cluster_.rank() == 0) model_->NoticeUntrained(options_);
    const Pretrained* weights = model_->pretrained();
    if (weights == nullptr || weights->folder.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(settings_, ReadJson(weights->folder / "generation_config.json"));
    if (settings_.is_null()) settings_ = weights->config;
    return absl::OkStatus();
  }

  absl::StatusOr<std::filesystem::path> TokenizerFolder() const {
    if (std::string folder = model_->tokenizer_folder(); !folder.empty()) return folder;
    return Invalid(options_.path, " comes with no tokenizer.json; give its folder as model.tokenizer");
  }

  absl::StatusOr<std::vector<std::string>> Write(const std::vector<std::string>& prompts,
                                                 bool add_special_tokens, const Sampling& sampling,
                                                 const Stream& stream) {
    if (!tokenizer_) {
      ASSIGN_OR_RETURN(const std::filesystem::path folder, TokenizerFolder());
      ASSIGN_OR_RETURN(tokenizer_, Tokenizer::Load(folder / "tokenizer.json"));
    }
    std::vector<Ids> ids;
    std::vector<TextStream> decoders;
    for (const std::string& prompt : prompts) {
      absl::StatusOr<Ids> encoded = tokenizer_->Encode(prompt, add_special_tokens);
      RETURN_IF_ERROR(Annotate(absl::StrCat("prompt ", ids.size() + 1), encoded.status()));
      decoders.emplace_back(*tokenizer_, ids.emplace_back(*std::move(encoded)));
    }
    std::vector<std::string> texts(prompts.size());
    const auto add = [&](size_t prompt, const std::string& piece) {
      texts[prompt] += piece;
      if (stream && !piece.empty()) stream(prompt, piece);
    };
    RETURN_IF_ERROR(Continue(ids, sampling, [&](size_t prompt, int32_t id) {
                      add(prompt, decoders[prompt].Add(id));
                    }).status());
    for (size_t prompt = 0; prompt < prompts.size(); ++prompt) add(prompt, decoders[prompt].Finish());
    return texts;
  }

  absl::StatusOr<std::vector<Ids>> Continue(const std::vector<Ids>& prompts, const Sampling& sampling,
                                            const IdStream& stream) {
    ASSIGN_OR_RETURN(Sampler sampler, Sampler::Of(sampling, settings_));
    if (prompts.empty()) return prompts;
    const int64_t room =
        context_.value_or(INT64_MAX) - std::ssize(*std::ranges::max_element(prompts, {}, std::ranges::size));
    const int64_t new_tokens = sampling.max_tokens.value_or(std::clamp<int64_t>(room, 1, kUsualNewTokens));
    RETURN_IF_ERROR(MakeRoom(prompts, new_tokens));
    std::vector<Ids> texts = prompts;
    for (size_t first = 0; first < texts.size(); first += cached_->rows())
      RETURN_IF_ERROR(Extend(texts, first, new_tokens, sampler, stream));
    for (size_t i = 0; i < texts.size(); ++i)
      texts[i].erase(texts[i].begin(), texts[i].begin() + std::ssize(prompts[i]));
    return texts;
  }

 private:
  absl::Status MakeRoom(const std::vector<Ids>& prompts, int64_t new_tokens) {
    if (new_tokens < 1 || new_tokens > kMostNewTokens)
      return Invalid("max_tokens is ", new_tokens, ", but must be from 1 to ", kMostNewTokens);
    int64_t length = 0;
    for (size_t i = 0; i < prompts.size(); ++i) {
      const int64_t given = std::ssize(prompts[i]);
      if (given == 0) return Invalid("prompt ", i + 1, " has no tokens, but needs one to go on from");
      if (context_ && given + new_tokens > *context_)
        return Invalid("prompt ", i + 1, " has ", given, " tokens and max_tokens is ", new_tokens,
                       ", but the model's context is ", *context_);
      length = std::max(length, given + new_tokens);
    }
    const int64_t rows =
        CeilDiv(std::ssize(prompts), CeilDiv(std::ssize(prompts), int64_t{kMostPromptsAtOnce}));
    if (cached_ && cached_->rows() == rows && cached_->length() >= length) return absl::OkStatus();
    // A chat that grows should not compile at every turn.
    if (cached_ && cached_->length() < length)
      length = std::min(std::max(length, 2 * cached_->length()), context_.value_or(INT64_MAX));
    cached_.reset();
    ASSIGN_OR_RETURN(cached_, CachedModel::Compile(file_, *model_, options_, rows, length, cluster_));
    return absl::OkStatus();
  }

  // As many of the texts from `first` on as the model has rows.
  absl::Status Extend(std::vector<Ids>& texts, size_t first, int64_t new_tokens, Sampler& sampler,
                      const IdStream& stream) {
    cached_->Forget();
    std::vector<std::span<const int32_t>> unseen(cached_->rows());
    for (size_t row = 0; row < unseen.size() && first + row < texts.size(); ++row)
      unseen[row] = texts[first + row];
    for (int64_t made = 0; made < new_tokens && !std::ranges::all_of(unseen, std::ranges::empty); ++made) {
      ASSIGN_OR_RETURN(const Tensor logits, cached_->Feed(unseen));
      const size_t vocabulary = logits.shape()[1];
      for (size_t row = 0; row < unseen.size(); ++row) {
        if (std::exchange(unseen[row], {}).empty()) continue;
        Ids& text = texts[first + row];
        ASSIGN_OR_RETURN(
            const int32_t id,
            sampler.Choose(logits.values<float>().subspan(row * vocabulary, vocabulary), first + row, text));
        if (sampler.Ends(id)) continue;
        unseen[row] = {&text.emplace_back(id), 1};
        if (stream) stream(first + row, id);
      }
    }
    return absl::OkStatus();
  }

  JobOptions options_;
  Cluster cluster_;
  JobFile file_;
  std::optional<JobModel> model_;
  std::optional<int64_t> context_;
  nlohmann::json settings_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<CachedModel> cached_;
};

absl::StatusOr<Generator> OpenGenerator(const JobOptions& job, const Cluster& cluster) {
  auto impl = std::make_unique<Generator::Impl>(job, cluster);
  RETURN_IF_ERROR(cluster.Agree(impl->Open()));
  return Generator(std::move(impl));
}

absl::StatusOr<Generator> Generator::Load(const std::string& model, const std::vector<std::string>& overrides,
                                          const Cluster& cluster) {
  return OpenGenerator({model, overrides}, cluster);
}

Generator::Generator(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

absl::StatusOr<std::vector<std::string>> Generator::Generate(const std::vector<std::string>& prompts,
                                                             const Sampling& sampling, const Stream& stream) {
  return impl_->Write(prompts, /*add_special_tokens=*/true, sampling, stream);
}

absl::StatusOr<std::vector<std::string>> Generator::Answer(const std::vector<std::vector<ChatMessage>>& chats,
                                                           const Sampling& sampling, const Stream& stream) {
  ASSIGN_OR_RETURN(const std::filesystem::path folder, impl_->TokenizerFolder());
  ASSIGN_OR_RETURN(const ChatTemplate chat_template, ChatTemplate::Load(folder));
  std::vector<std::string> prompts(chats.size());
  for (size_t i = 0; i < chats.size(); ++i) {
    ASSIGN_OR_RETURN(prompts[i], chat_template.Render(chats[i], /*add_generation_prompt=*/true));
  }
  // The template has written them.
  return impl_->Write(prompts, /*add_special_tokens=*/false, sampling, stream);
}

absl::StatusOr<std::vector<Generator::Ids>> Generator::Continue(
    const std::vector<Ids>& prompts, const Sampling& sampling,
    const std::function<void(size_t prompt, int32_t id)>& stream) {
  return impl_->Continue(prompts, sampling, stream);
}

}  // namespace sluice

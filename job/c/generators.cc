// The functions of a sluice_generator.
#include <mutex>
#include <span>

#include "core/base/status.h"
#include "job/c/crossing.h"
#include "job/generator.h"
#include "nlohmann/json.hpp"

struct sluice_generator {  // NOLINT(readability-identifier-naming)
  sluice::Generator generator;
  std::mutex turn;
};

namespace sluice::c {
namespace {

using Json = nlohmann::json;

struct TextRequest {
  static absl::StatusOr<TextRequest> Parse(const char* text) {
    const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!json.is_object() || json.contains("prompts") == json.contains("chats"))
      return Invalid("the request must be a JSON object with either \"prompts\" or \"chats\"");
    TextRequest request;
    for (const auto& [key, value] : json.items()) {
      try {
        RETURN_IF_ERROR(request.Set(key, value));
      } catch (const Json::exception& error) {
        return Invalid("the request's \"", key, "\" is malformed: ", error.what());
      }
    }
    return request;
  }

  absl::Status Set(const std::string& key, const Json& value) {
    const std::map<std::string, std::optional<double>*> numbers{
        {"repetition_penalty", &sampling.repetition_penalty},
        {"temperature", &sampling.temperature},
        {"top_p", &sampling.top_p}};
    if (key == "prompts") {
      value.get_to(prompts);
    } else if (key == "chats") {
      for (const auto& chat : value.get<std::vector<std::vector<std::map<std::string, std::string>>>>()) {
        std::vector<ChatMessage>& messages = chats.emplace_back();
        for (const auto& message : chat) {
          if (message.size() != 2 || !message.contains("role") || !message.contains("content"))
            return Invalid("each message of a chat must have just the keys \"role\" and \"content\"");
          messages.push_back({message.at("role"), message.at("content")});
        }
      }
    } else if (numbers.contains(key)) {
      *numbers.at(key) = value.get<double>();
    } else if (key != "max_tokens" && key != "top_k" && key != "seed") {
      return Invalid("the request has the key \"", key,
                     "\", but may have only prompts, chats, max_tokens, temperature, top_k, top_p, "
                     "repetition_penalty and seed");
    } else if (!value.is_number_integer()) {
      return Invalid("the request's \"", key, "\" must be a whole number");
    } else if (key == "seed") {
      value.get_to(sampling.seed);
    } else {
      (key == "top_k" ? sampling.top_k : sampling.max_tokens) = value.get<int64_t>();
    }
    return absl::OkStatus();
  }

  std::vector<std::string> prompts;
  std::vector<std::vector<ChatMessage>> chats;
  Sampling sampling;
};

}  // namespace

extern "C" {

sluice_error* sluice_generator_open(const char* model, const char* const* settings, size_t count, int ranks,
                                    sluice_generator** generator) {
  return Guarded({{"model", model}, {"generator", generator}}, [&]() -> absl::Status {
    if (count > 0 && (settings == nullptr || std::ranges::count(std::span(settings, count), nullptr) > 0))
      return Invalid("one of the ", count, " settings is null");
    ASSIGN_OR_RETURN(const Cluster cluster, ClusterOf(ranks));
    ASSIGN_OR_RETURN(Generator loaded, Generator::Load(model, {settings, settings + count}, cluster));
    *generator = new sluice_generator{std::move(loaded)};
    return absl::OkStatus();
  });
}

void sluice_generator_close(sluice_generator* generator) {
  if (generator != nullptr) const std::lock_guard last_call(generator->turn);
  delete generator;
}

sluice_error* sluice_generate(sluice_generator* generator, const char* request, sluice_text_callback callback,
                              void* context) {
  struct Enough {};
  return Guarded(
      {{"generator", generator}, {"request", request}, {"callback", reinterpret_cast<void*>(callback)}},
      [&]() -> absl::Status {
        ASSIGN_OR_RETURN(const TextRequest given, TextRequest::Parse(request));
        const auto stream = [&](size_t prompt, std::string_view text) {
          if (callback(context, prompt, text.data(), text.size()) != 0) throw Enough();
        };
        const std::lock_guard lock(generator->turn);
        try {
          Generator& model = generator->generator;
          return (given.chats.empty() ? model.Generate(given.prompts, given.sampling, stream)
                                      : model.Answer(given.chats, given.sampling, stream))
              .status();
        } catch (const Enough&) {
          return absl::OkStatus();
        }
      });
}

}  // extern "C"
}  // namespace sluice::c

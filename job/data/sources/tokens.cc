// The source `tokens`.
#include "core/base/status.h"
#include "job/data/sources/array_source.h"

namespace sluice {
namespace {

absl::StatusOr<std::unique_ptr<SampleSource>> OpenTokensSource(const JobFile& file, const JobModel& model,
                                                               Mode mode) {
  const config::Source::Tokens& keys = SourceKeys(file, mode).tokens();
  const auto refuse = [&](const auto&... parts) {
    return file.places.Blame(SourceKey(mode, "tokens"), Invalid(parts...));
  };
  if (IsFloat(model.input_type()))
    return refuse(model.key(), " takes ", NameOf(model.input_type()), " inputs, not token ids");
  const std::optional<Shape> sample = keys.has_length() ? Shape{keys.length()} : model.UsualSample();
  if (!sample) return refuse("missing key \"length\": the model takes sequences of any length");
  std::optional<int64_t> width;
  if (keys.format() != config::Source::Tokens::AUTO) width = keys.format();
  const bool has_tokenizer = model.pretrained() != nullptr && model.pretrained()->has_tokenizer;
  const auto open = [&](bool targets) {
    return SourceArray{"tokens.path", keys.path(),
                       OpenTokenColumn(keys.path(), width, sample->front(), targets, has_tokenizer)};
  };
  return OpenArraySource(file, model, mode, open(/*targets=*/false), open(/*targets=*/true));
}

const bool kTokensIsKnown = RegisterSource({"tokens", SourceKind::Content::kSequences, OpenTokensSource});

}  // namespace
}  // namespace sluice

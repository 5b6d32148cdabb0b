#include "job/generate/cached_model.h"

#include <algorithm>
#include <bit>

#include "core/base/status.h"
#include "job/setup/model/decoder.h"

namespace sluice {
namespace {

// Enough for products to run at full speed.
constexpr int64_t kTokensAtOnce = 512;
// Each width is a plan, and compiling one costs more than a few tokens of padding.
constexpr int64_t kLeastPromptWidth = 16;

constexpr char kSlot[] = "slot";
constexpr char kOffset[] = "offset";
constexpr char kWanted[] = "wanted";

}  // namespace

absl::StatusOr<CachedModel> CachedModel::Compile(const JobFile& file, const JobModel& model,
                                                 const JobOptions& options, int64_t rows, int64_t length,
                                                 const Cluster& cluster) {
  const config::Job::Precision precision = file.job.precision();
  const DType dtype = precision == config::Job::BF16  ? DType::kBF16
                      : precision == config::Job::F16 ? DType::kF16
                                                      : DType::kF32;
  JobBuilder builder([&model, length, dtype](const Scope& scope, const Inputs& in) {
    // Padding goes to a slot after the text's.
    const auto sequences =
        nn::Sequences::Continuing(in[kPosition], {length + 1, dtype, in[kOffset], in[kSlot], in[kWanted]});
    return Outputs{
        {kOutput, static_cast<const Decoder&>(model.family()).Logits(scope, in[kInput], sequences)}};
  });
  for (const char* name : {kInput, kPosition, kSlot}) builder.Input(name, {rows, -1}, DType::kI64);
  for (const char* name : {kOffset, kWanted}) builder.Input(name, {rows}, DType::kI64);
  builder.Prepare(Mode::kEvaluate, {{kInput, {rows, 1}}, {kPosition, {rows, 1}}, {kSlot, {rows, 1}}});
  model.Configure(builder, options);
  ASSIGN_OR_RETURN(Predictor predictor, builder.CompilePredictor({}, cluster));
  RETURN_IF_ERROR(model.LoadWeights(predictor, cluster));
  return CachedModel(std::move(predictor), rows, length,
                     std::min(length, std::max(kTokensAtOnce / rows, kLeastPromptWidth)));
}

absl::StatusOr<Tensor> CachedModel::FeedPiece(std::vector<std::span<const int32_t>>& tokens, int64_t width) {
  Tensors inputs;
  const auto add = [&](const char* name, const Shape& shape) {
    return inputs.try_emplace(name, DType::kI64, shape).first->second.values<int64_t>();
  };
  const std::span<int64_t> ids = add(kInput, {rows(), width});
  const std::span<int64_t> positions = add(kPosition, {rows(), width});
  const std::span<int64_t> slots = add(kSlot, {rows(), width});
  const std::span<int64_t> offsets = add(kOffset, {rows()});
  const std::span<int64_t> wanted = add(kWanted, {rows()});
  for (int64_t row = 0; row < rows(); ++row) {
    const int64_t count = std::min(std::ssize(tokens[row]), width);
    offsets[row] = count > 0 ? fed_[row] : 0;
    wanted[row] = row * width + std::max<int64_t>(count - 1, 0);
    for (int64_t t = 0; t < width; ++t) {
      ids[row * width + t] = t < count ? tokens[row][t] : 0;
      positions[row * width + t] = t < count ? fed_[row] + t : 0;
      slots[row * width + t] = row * (length_ + 1) + (t < count ? fed_[row] + t : length_);
    }
    fed_[row] += count;
    tokens[row] = tokens[row].subspan(count);
  }
  ASSIGN_OR_RETURN(const Tensors outputs, predictor_.Run(inputs));
  return outputs.at(kOutput).Cast(DType::kF32);
}

absl::StatusOr<Tensor> CachedModel::Feed(std::vector<std::span<const int32_t>> tokens) {
  std::optional<Tensor> logits;
  while (true) {
    const std::vector<std::span<const int32_t>> before = tokens;
    const int64_t longest = std::ssize(*std::ranges::max_element(tokens, {}, std::ranges::size));
    if (longest == 0 && logits) return *logits;
    const int64_t width =
        longest <= 1 ? 1
                     : std::min(RoundUp(longest, std::max<int64_t>(std::bit_floor<uint64_t>(longest) / 4,
                                                                   kLeastPromptWidth)),
                                most_tokens_);
    ASSIGN_OR_RETURN(const Tensor piece, FeedPiece(tokens, width));
    if (!logits) logits = piece;
    const int64_t vocabulary = piece.shape()[1];
    for (int64_t row = 0; piece.data() != logits->data() && row < rows(); ++row) {
      if (!before[row].empty())
        std::ranges::copy(piece.values<float>().subspan(row * vocabulary, vocabulary),
                          &logits->values<float>()[row * vocabulary]);
    }
  }
}

}  // namespace sluice

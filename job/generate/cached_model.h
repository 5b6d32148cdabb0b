// A language model that keeps the keys and values of the tokens that it has been fed.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "job/setup/model/job_model.h"

namespace sluice {

class CachedModel {
 public:
  // For so many texts of up to `length` tokens. The model must be a Decoder.
  static absl::StatusOr<CachedModel> Compile(const JobFile& file, const JobModel& model,
                                             const JobOptions& options, int64_t rows, int64_t length,
                                             const Cluster& cluster);

  int64_t rows() const { return std::ssize(fed_); }
  int64_t length() const { return length_; }
  // Begins new texts.
  void Forget() { fed_.assign(fed_.size(), 0); }
  // Adds each row's tokens to its text, and gives the logits [rows,vocab] of the next. Those of a row that
  // got none mean nothing.
  absl::StatusOr<Tensor> Feed(std::vector<std::span<const int32_t>> tokens);

 private:
  CachedModel(Predictor predictor, int64_t rows, int64_t length, int64_t most_tokens)
      : predictor_(std::move(predictor)), length_(length), most_tokens_(most_tokens), fed_(rows) {}

  // Takes up to `width` tokens from each row.
  absl::StatusOr<Tensor> FeedPiece(std::vector<std::span<const int32_t>>& tokens, int64_t width);

  Predictor predictor_;
  int64_t length_;
  int64_t most_tokens_;  // Of a row, in one call.
  std::vector<int64_t> fed_;
};

}  // namespace sluice

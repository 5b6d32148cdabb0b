// The outputs of a model to which the trainer gives a meaning. docs/cpp_api.md lists them.
#pragma once

namespace sluice {

// A mean: over `count` things, or without that over the samples.
inline constexpr char kLoss[] = "loss";
inline constexpr char kCount[] = "count";
// Of those.
inline constexpr char kCorrect[] = "correct";
inline constexpr char kCorrectOfFive[] = "correct_of_5";
// For each class.
inline constexpr char kIntersections[] = "intersections";
inline constexpr char kUnions[] = "unions";
// A mean, as the loss is.
inline constexpr char kLogPerplexity[] = "log_perplexity";
// Of a family with experts: what it adds to the job's loss, and nn::ExpertLoad.
inline constexpr char kBalance[] = "loss/balance";
inline constexpr char kExpertLoad[] = "expert_load";
// After the name of any mean: what it is a mean over.
inline constexpr char kCountSuffix[] = "/count";
// Before the names of the terms of a job file's loss.
inline constexpr char kLossPart[] = "loss/";

}  // namespace sluice

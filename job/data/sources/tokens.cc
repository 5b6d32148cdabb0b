// The source `tokens`.
#include "core/base/status.h"
#include "job/data/paths.h"
#include "job/data/sources/array_source.h"

namespace sluice {
namespace {

OpenedSource OpenTokens(const std::vector<std::string>& paths, int64_t length, std::optional<int64_t> width,
                        bool has_tokenizer, const std::string& label) {
  const absl::StatusOr<std::vector<std::string>> files = ListFiles(paths);
  RETURN_IF_ERROR(Annotate(label, files.status()));
  const bool sharded = files->size() > 1;
  ArraySource::Arrays arrays;
  for (const bool targets : {false, true}) {
    arrays[targets ? kTarget : kInput] = {
        label, DescribeFiles(*files),
        sharded ? OpenTokenShards(*files, width, length, targets, has_tokenizer)
                : OpenTokenColumn(files->front(), width, length, targets, has_tokenizer)};
  }
  return ArraySource::Whole(std::make_shared<ArraySource>(
      std::move(arrays), sharded ? ArraySource::Storage::kTokenShards : ArraySource::Storage::kTokenFiles));
}

OpenedSource OpenTokensOfJob(const SourceKind::Request& request) {
  const config::Source::Tokens& keys = request.keys.tokens();
  ASSIGN_OR_RETURN(const int64_t length, request.Length(keys.has_length(), keys.length()));
  std::optional<int64_t> width;
  if (keys.format() != config::Source::Tokens::AUTO) width = keys.format();
  return OpenTokens({keys.path().begin(), keys.path().end()}, length, width, request.has_tokenizer,
                    request.labels("path"));
}

const bool kTokensIsKnown = RegisterSource({"tokens", SourceKind::Content::kSequences, OpenTokensOfJob});

}  // namespace

OpenedSource sources::Tokens(const std::string& path, int64_t length, std::optional<int64_t> token_bytes) {
  return Tokens(std::vector{path}, length, token_bytes);
}

OpenedSource sources::Tokens(const std::vector<std::string>& paths, int64_t length,
                             std::optional<int64_t> token_bytes) {
  if (length < 1) return Invalid("the sequences' length is ", length, ", but must be at least 1");
  if (const int64_t bytes = token_bytes.value_or(1); bytes != 1 && bytes != 2 && bytes != 4)
    return Invalid("token_bytes is ", bytes, ", but must be 1, 2 or 4");
  return OpenTokens(paths, length, token_bytes, /*has_tokenizer=*/false, "");
}

}  // namespace sluice

// Sources whose inputs and targets are each one array.
#include <optional>
#include <utility>

#include "absl/crc/crc32c.h"
#include "core/base/status.h"
#include "job/data/changes.h"
#include "job/data/column.h"
#include "job/nn/losses.h"
#include "job/train/sources/idx_transform.h"
#include "job/train/sources/sample_source.h"

namespace sluice {
namespace {

class ArraySource final : public SampleSource {
 public:
  ArraySource(const JobFile& file, Mode mode) : SampleSource(file, mode), keys_(SourceKeys(file, mode)) {}

  absl::Status Open(const JobModel& model) {
    RETURN_IF_ERROR(OpenColumns(model));
    if (ElementCount(input_column_->shape()) == 0) {
      return Blame(inputs(),
                   Invalid("there is no data: the inputs have the shape ", ToString(input_column_->shape())));
    }
    if (samples() != target_column_->samples()) {
      return Blame(targets(),
                   Invalid("there are ", target_column_->samples(), " targets for ", samples(), " inputs"));
    }
    if (!keys_.has_idx()) return absl::OkStatus();
    ASSIGN_OR_RETURN(transform_, IdxTransform::Of(file(), mode(), inputs().sample_shape, model.input_type()));
    return absl::OkStatus();
  }

  int64_t samples() const override { return input_column_->samples(); }

  absl::Status Load(const Needs& needs) override {
    const KeyPlaces& places = file().places;
    if (watched_) RETURN_IF_ERROR(places.Blame(inputs().key, watched_->Load()));
    RETURN_IF_ERROR(places.Blame(inputs().key, input_column_->Load()));
    RETURN_IF_ERROR(places.Blame(targets().key, target_column_->Load()));
    if (keys_.has_tokens()) {
      RETURN_IF_ERROR(places.Blame(inputs().key, input_column_->CheckTokens(needs.vocabulary)));
      if (!needs.classes) return absl::OkStatus();
      return places.Blame(targets().key, target_column_->CheckTokens(*needs.classes));
    }
    if (file().job.model().has_gpt2())
      RETURN_IF_ERROR(Blame(inputs(), input_column_->CheckTokens(needs.vocabulary)));
    if (!needs.classes) return absl::OkStatus();
    return Blame(targets(), CheckLabels(*target_column_, *needs.classes, kIgnoredTarget));
  }

  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override {
    absl::Status status = ReadRows(samples, epoch, rows);
    // Afterwards, so that it covers these rows. A change also explains any error in them.
    if (watched_) RETURN_IF_ERROR(file().places.Blame(inputs().key, watched_->CheckUnchanged()));
    return status;
  }

  Notes identity() const override {
    const auto digest = watched_ ? watched_->digest()
                                 : static_cast<uint32_t>(absl::ExtendCrc32c(
                                       absl::ComputeCrc32c(input_column_->held()), target_column_->held()));
    Notes notes{{kContents, absl::StrCat("hash ", absl::Hex(digest))}};
    if (watched_ && !watched_->digest_is_whole()) notes[kModified] = absl::StrCat(watched_->modified());
    return notes;
  }

 private:
  absl::Status ReadRows(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const {
    if (rows.contains(kInput)) {
      const Tensor& input = rows.at(kInput);
      const Tensor read = transform_ ? Tensor(DType::kF32, input.shape()) : input;
      RETURN_IF_ERROR(file().places.Blame(inputs().key, input_column_->Read(samples, read)));
      if (transform_) transform_->Apply(read, samples, epoch, input);
    }
    if (!rows.contains(kTarget)) return absl::OkStatus();
    return file().places.Blame(targets().key, target_column_->Read(samples, rows.at(kTarget)));
  }

  absl::StatusOr<int64_t> SequenceLength(const JobModel& model) const {
    const auto refuse = [&](const auto&... parts) {
      return file().places.Blame(SourceKey(mode(), "tokens"), Invalid(parts...));
    };
    if (IsFloat(model.input_type()))
      return refuse(model.key(), " takes ", NameOf(model.input_type()), " inputs, not token ids");
    if (keys_.tokens().has_length()) return keys_.tokens().length();
    if (const std::optional<Shape> usual = model.UsualSample()) return usual->front();
    return refuse("missing key \"length\": the model takes sequences of any length");
  }

  absl::Status OpenColumns(const JobModel& model) {
    Part parts[2];
    const auto open = [&](bool targets, const char* name, const std::string& path,
                          absl::StatusOr<std::unique_ptr<Column>> opened) -> absl::Status {
      const std::string key = SourceKey(mode(), name);
      std::unique_ptr<Column>& column = targets ? target_column_ : input_column_;
      ASSIGN_OR_RETURN(column, file().places.Blame(key, std::move(opened)));
      parts[targets ? 1 : 0] = {key, path, column->dtype(), column->sample_shape()};
      return absl::OkStatus();
    };
    if (keys_.has_idx()) {
      const config::Source::Idx& idx = keys_.idx();
      RETURN_IF_ERROR(open(false, "idx.images", idx.images(), OpenIdxImages(idx.images())));
      RETURN_IF_ERROR(open(true, "idx.labels", idx.labels(), OpenIdxLabels(idx.labels())));
    } else if (keys_.has_tokens()) {
      ASSIGN_OR_RETURN(const int64_t length, SequenceLength(model));
      std::optional<int64_t> width;
      if (keys_.tokens().format() != config::Source::Tokens::AUTO) width = keys_.tokens().format();
      const std::string& path = keys_.tokens().path();
      const bool has_tokenizer = model.pretrained() != nullptr && model.pretrained()->has_tokenizer;
      for (const bool targets : {false, true}) {
        RETURN_IF_ERROR(
            open(targets, "tokens.path", path, OpenTokenColumn(path, width, length, targets, has_tokenizer)));
      }
    } else {
      const std::string& path = keys_.tensors().path();
      for (const bool targets : {false, true})
        RETURN_IF_ERROR(
            open(targets, "tensors.path", path, OpenTensorColumn(path, targets ? kTarget : kInput)));
    }
    Describe(parts[0], parts[1]);
    if (keys_.has_idx()) return absl::OkStatus();
    ASSIGN_OR_RETURN(watched_, file().places.Blame(inputs().key, WatchedFile::Open(inputs().path)));
    return absl::OkStatus();
  }

  const config::Source& keys_;
  std::unique_ptr<Column> input_column_;
  std::unique_ptr<Column> target_column_;
  std::optional<IdxTransform> transform_;
  mutable std::optional<WatchedFile> watched_;  // The file of both columns, unless they are held in memory.
};

}  // namespace

absl::StatusOr<std::unique_ptr<SampleSource>> OpenArraySource(const JobFile& file, const JobModel& model,
                                                              Mode mode) {
  auto source = std::make_unique<ArraySource>(file, mode);
  RETURN_IF_ERROR(source->Open(model));
  return source;
}

}  // namespace sluice

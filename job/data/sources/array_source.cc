#include "job/data/sources/array_source.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "core/base/status.h"
#include "job/data/changes.h"
#include "job/data/sources/idx_transform.h"
#include "job/nn/losses.h"

namespace sluice {
namespace {

using Content = SourceKind::Content;

class ArraySource final : public SampleSource {
 public:
  ArraySource(const JobFile& file, Mode mode)
      : SampleSource(file, mode), content_(SourceKindOf(SourceKeys(file, mode)).content) {}

  absl::Status Open(const JobModel& model, SourceArray given_inputs, SourceArray given_targets) {
    language_ = model.traits().language;
    ASSIGN_OR_RETURN(Part input_part, Take(std::move(given_inputs), input_column_));
    ASSIGN_OR_RETURN(Part target_part, Take(std::move(given_targets), target_column_));
    Describe(std::move(input_part), std::move(target_part));
    if (ElementCount(input_column_->shape()) == 0) {
      return Blame(inputs(),
                   Invalid("there is no data: the inputs have the shape ", ToString(input_column_->shape())));
    }
    if (samples() != target_column_->samples()) {
      return Blame(targets(),
                   Invalid("there are ", target_column_->samples(), " targets for ", samples(), " inputs"));
    }
    if (content_ != Content::kHeldImages) return absl::OkStatus();
    ASSIGN_OR_RETURN(transform_, IdxTransform::Of(file(), mode(), inputs().sample_shape, model.input_type()));
    return absl::OkStatus();
  }

  int64_t samples() const override { return input_column_->samples(); }

  absl::Status Load(const Needs& needs) override {
    const KeyPlaces& places = file().places;
    for (Watched& each : watched_) RETURN_IF_ERROR(places.Blame(each.key, each.file.Load()));
    RETURN_IF_ERROR(places.Blame(inputs().key, input_column_->Load()));
    RETURN_IF_ERROR(places.Blame(targets().key, target_column_->Load()));
    if (content_ == Content::kSequences) {
      RETURN_IF_ERROR(places.Blame(inputs().key, input_column_->CheckTokens(needs.vocabulary)));
      if (!needs.classes) return absl::OkStatus();
      return places.Blame(targets().key, target_column_->CheckTokens(*needs.classes));
    }
    if (language_) RETURN_IF_ERROR(Blame(inputs(), input_column_->CheckTokens(needs.vocabulary)));
    if (!needs.classes) return absl::OkStatus();
    return Blame(targets(), CheckLabels(*target_column_, *needs.classes, kIgnoredTarget));
  }

  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override {
    absl::Status status = ReadRows(samples, epoch, rows);
    // Afterwards, so that it covers these rows. A change also explains any error in them.
    for (Watched& each : watched_) RETURN_IF_ERROR(file().places.Blame(each.key, each.file.CheckUnchanged()));
    return status;
  }

  Notes identity() const override {
    const auto held = static_cast<uint32_t>(
        absl::ExtendCrc32c(absl::ComputeCrc32c(input_column_->held()), target_column_->held()));
    Notes notes{{kContents, watched_.empty() ? absl::StrCat("hash ", absl::Hex(held)) : "hash"}};
    for (const Watched& each : watched_) {
      absl::StrAppend(&notes[kContents], " ", absl::Hex(each.file.digest()));
      if (each.file.digest_is_whole()) continue;
      std::string& times = notes[kModified];
      absl::StrAppend(&times, times.empty() ? "" : " ", each.file.modified());
    }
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

  absl::StatusOr<Part> Take(SourceArray array, std::unique_ptr<Column>& column) {
    const std::string key = SourceKey(mode(), array.key);
    ASSIGN_OR_RETURN(column, file().places.Blame(key, std::move(array.column)));
    if (content_ != Content::kHeldImages && (watched_.empty() || watched_[0].key != key)) {
      ASSIGN_OR_RETURN(WatchedFile watched, file().places.Blame(key, WatchedFile::Open(array.path)));
      watched_.push_back({key, std::move(watched)});
    }
    return Part{key, array.path, column->dtype(), column->sample_shape()};
  }

  struct Watched {
    std::string key;
    WatchedFile file;
  };

  Content content_;
  bool language_ = false;
  std::unique_ptr<Column> input_column_;
  std::unique_ptr<Column> target_column_;
  std::optional<IdxTransform> transform_;
  mutable std::vector<Watched> watched_;  // The columns' files, unless they are held in memory.
};

}  // namespace

absl::StatusOr<std::unique_ptr<SampleSource>> OpenArraySource(const JobFile& file, const JobModel& model,
                                                              Mode mode, SourceArray inputs,
                                                              SourceArray targets) {
  auto source = std::make_unique<ArraySource>(file, mode);
  RETURN_IF_ERROR(source->Open(model, std::move(inputs), std::move(targets)));
  return source;
}

}  // namespace sluice

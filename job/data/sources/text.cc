// The sources `text` and `chat`.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/data/paths.h"
#include "job/data/sources/stock_source.h"
#include "job/data/text/corpus/corpus.h"
#include "job/data/text/corpus/packing.h"
#include "job/nn/losses.h"
#include "kernels/cpu/device.h"

namespace sluice {
namespace {

absl::Status CheckTextOptions(const sources::TextOptions& options, corpus::Content content) {
  constexpr int64_t kMostLength = 1 << 24;
  if (options.tokenizer.empty())
    return Invalid("a model folder with a tokenizer.json is needed, to read text");
  if (options.length < 1 || options.length > kMostLength)
    return Invalid("`length` is ", options.length, ", but must be from 1 to ", kMostLength);
  if (options.threads.value_or(1) < 1)
    return Invalid("`threads` is ", *options.threads, ", but must be at least 1");
  if (content == corpus::Content::kChats && options.labels) return Invalid("chats cannot have `labels`");
  if (!options.labels && !options.classes.empty())
    return Invalid("`classes` are only for texts with `labels`");
  return absl::OkStatus();
}

class TextSource final : public StockSource {
 public:
  TextSource(const sources::TextOptions& options, std::string label)
      : options_(options), label_(std::move(label)), rows_(options.length, options.pack && !options.labels) {
    const ColumnType row{DType::kI64, {options.length}};
    columns_ = {{kInput, row},
                {options.labels ? kMask : kPosition, row},
                {kTarget, options.labels ? ColumnType{DType::kI64, {}} : row}};
  }

  absl::Status Open(const std::vector<std::string>& paths, corpus::Content content) {
    RETURN_IF_ERROR(CheckTextOptions(options_, content));
    ASSIGN_OR_RETURN(const std::vector<std::string> files, ListFiles(paths));
    name_ = DescribeFiles(files);
    ASSIGN_OR_RETURN(corpus::Encoder encoder,
                     corpus::Encoder::Load(options_.tokenizer, content, options_.length));
    ASSIGN_OR_RETURN(team_, ThreadTeam::Start(options_.threads.value_or(AvailableCores())));
    ASSIGN_OR_RETURN(corpus_,
                     corpus::Corpus::Scan(files, std::move(encoder), *team_,
                                          [&](int64_t begin, int64_t end) { AddDocument(begin, end); }));
    rows_.Finish();
    if (rows_.size() == 0) return Invalid("there is no data in ", name_);
    return NumberClasses();
  }

  int64_t samples() const override { return rows_.size(); }
  Columns columns() const override { return columns_; }
  std::vector<std::string> class_names() const override { return options_.classes; }

  absl::Status Keep(const std::set<std::string>& names) override {
    std::erase_if(columns_, [&](const auto& column) { return !names.contains(column.first); });
    return absl::OkStatus();
  }

  absl::Status Load(const Needs& needs) override {
    for (const auto& [name, use] : needs.uses) {
      if (name == kTarget && options_.labels) {
        RETURN_IF_ERROR(Annotate(label_, CheckLabels(use)));
      } else if (const auto limit = use.vocabulary ? use.vocabulary : use.classes;
                 limit && (name == kInput || name == kTarget)) {
        RETURN_IF_ERROR(Annotate(label_, CheckIds(*limit)));
      }
    }
    ASSIGN_OR_RETURN(team_, ThreadTeam::Start(options_.threads.value_or(needs.ReadingThreads())));
    return absl::OkStatus();
  }

  absl::Status Read(std::span<const int64_t> samples, int64_t /*epoch*/, const Tensors& rows) const override {
    Tensors wide;
    for (const auto& [name, tensor] : rows)
      wide[name] = tensor.dtype() == DType::kI64 ? tensor : Tensor(DType::kI64, tensor.shape());
    const auto read_row = [&](int /*member*/, int64_t row) {
      ASSIGN_OR_RETURN(const Row values,
                       options_.labels ? LabelledRow(samples[row]) : RowOfDocuments(samples[row]));
      for (const auto& [name, tensor] : wide) {
        const std::vector<int64_t>& column = values.at(name);
        std::ranges::copy(column, tensor.values<int64_t>().begin() + row * std::ssize(column));
      }
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(Annotate(label_, team_->Run(std::ssize(samples), read_row)));
    for (const auto& [name, tensor] : rows) {
      if (tensor.dtype() != DType::kI64)
        std::memcpy(tensor.data(), wide[name].Cast(tensor.dtype()).data(), tensor.bytes());
    }
    return absl::OkStatus();
  }

  Notes identity() const override {
    const auto shown = [](uint64_t hash) { return absl::StrCat("hash ", absl::Hex(hash)); };
    Notes notes{{kContents, shown(corpus_->digest())}};
    for (const auto& [name, hash] : corpus_->encoder().hashes()) notes[name] = shown(hash);
    if (options_.labels) notes["classes"] = shown(StableHash(absl::StrJoin(options_.classes, "\n")));
    return notes;
  }

  std::vector<std::string> notices() const override {
    std::string line = absl::StrCat(Plural(documents_, "document"), " in ", Plural(samples(), "row"), ", ",
                                    100 * rows_.tokens() / (samples() * options_.length), "% full");
    if (empty_texts_ > 0) absl::StrAppend(&line, "; left out ", Plural(empty_texts_, "empty text"));
    return {line};
  }

  absl::Status Blame(const std::string& /*column*/, const absl::Status& status) const override {
    return Annotate(label_, Annotate(name_, status));
  }

 private:
  using Row = std::map<std::string, std::vector<int64_t>>;

  void AddDocument(int64_t begin, int64_t end) {
    // A text's last token has no target, so it is not worth a row.
    const int64_t last_start = options_.labels ? begin : end - 2;
    ++(last_start < begin ? empty_texts_ : documents_);
    for (int64_t start = begin; start <= last_start; start += options_.length) {
      const int64_t tokens = std::min(options_.length, end - start);
      rows_.Add({start, static_cast<int32_t>(tokens), /*continued=*/start + tokens < end});
    }
  }

  absl::Status NumberClasses() {
    const auto& labels = corpus_->survey().labels;
    std::vector<std::string>& classes = options_.classes;
    const bool given = !classes.empty();
    for (const auto& [label, place] : labels) {
      if (!given && std::holds_alternative<std::string>(label))
        classes.push_back(std::get<std::string>(label));
    }
    for (const std::string& name : classes) {
      if (!class_numbers_.try_emplace(name, class_numbers_.size()).second)
        return Invalid("`classes` has \"", name, "\" twice");
    }
    for (const auto& [label, place] : labels) {
      const std::string* name = std::get_if<std::string>(&label);
      if (name != nullptr && !class_numbers_.contains(*name))
        return Invalid(corpus_->PlaceOf(place), ": the label \"", *name, "\" is not among the ",
                       classes.size(), " classes");
      if (name == nullptr && !given && !classes.empty()) {
        return Invalid(corpus_->PlaceOf(place), ": the label is a number, but ",
                       corpus_->PlaceOf(labels.rbegin()->second), " has a name; use one kind");
      }
    }
    return absl::OkStatus();
  }

  int64_t NumberOf(const corpus::Label& label) const {
    const std::string* name = std::get_if<std::string>(&label);
    return name != nullptr ? class_numbers_.at(*name) : std::get<int64_t>(label);
  }

  absl::Status CheckLabels(const ColumnUse& use) const {
    if (!use.classes && !use.probabilities) return absl::OkStatus();
    const int64_t classes = use.classes.value_or(2);
    if (std::ssize(options_.classes) > classes)
      return Invalid(name_, " has ", options_.classes.size(), " classes, but the model has ", classes);
    for (const auto& [label, place] : corpus_->survey().labels) {
      const int64_t number = NumberOf(label);
      if ((number >= 0 && number < classes) || number == kIgnoredTarget || number == use.ignore) continue;
      return Invalid(corpus_->PlaceOf(place), ": the label is ", number, ", but the model has ", classes,
                     " classes, so labels go from 0 to ", classes - 1);
    }
    return absl::OkStatus();
  }

  absl::Status CheckIds(int64_t vocabulary) const {
    const auto refuse = [&](std::string_view what, int32_t id) {
      return Invalid(what, " has the id ", id, " in the tokenizer of ", options_.tokenizer,
                     ", but the model's tokens go from 0 to ", vocabulary - 1);
    };
    const corpus::Corpus::Survey& survey = corpus_->survey();
    if (survey.greatest_id >= vocabulary)
      return refuse(corpus_->PlaceOf(survey.greatest_at) + ": a token", survey.greatest_id);
    const int32_t padding = corpus_->encoder().padding();
    return padding < vocabulary ? absl::OkStatus() : refuse("the pad token", padding);
  }

  absl::StatusOr<Row> LabelledRow(int64_t sample) const {
    const corpus::Piece piece = rows_[sample].front();
    ASSIGN_OR_RETURN(const corpus::Encoded text,
                     corpus_->Read(piece.first_token, piece.first_token + piece.tokens));
    Row row{{kTarget, {NumberOf(text.label)}}};
    row[kInput].assign(text.ids.begin(), text.ids.end());
    row[kInput].resize(options_.length, corpus_->encoder().padding());
    row[kMask].assign(piece.tokens, 1);
    row[kMask].resize(options_.length, 0);
    return row;
  }

  absl::StatusOr<Row> RowOfDocuments(int64_t sample) const {
    std::vector<int64_t> input(options_.length, corpus_->encoder().padding());
    std::vector<int64_t> target(options_.length, kIgnoredTarget);
    std::vector<int64_t> position(options_.length);
    int64_t at = 0;
    for (const auto& [first, tokens, continued] : rows_[sample]) {
      ASSIGN_OR_RETURN(const corpus::Encoded piece,
                       corpus_->Read(first, first + tokens + (continued ? 1 : 0)));
      for (int64_t i = 0; i < tokens; ++i, ++at) {
        input[at] = piece.ids[i];
        position[at] = i;
        if (i + 1 < std::ssize(piece.ids) && piece.trained[i + 1]) target[at] = piece.ids[i + 1];
      }
    }
    std::iota(position.begin() + at, position.end(), 0);
    return Row{{kInput, std::move(input)}, {kTarget, std::move(target)}, {kPosition, std::move(position)}};
  }

  sources::TextOptions options_;
  std::string label_;
  std::string name_;
  Columns columns_;
  std::unique_ptr<ThreadTeam> team_;
  std::optional<corpus::Corpus> corpus_;
  corpus::Rows rows_;
  int64_t documents_ = 0;
  int64_t empty_texts_ = 0;
  std::map<std::string, int64_t> class_numbers_;
};

OpenedSource OpenTextSource(const std::vector<std::string>& paths, const sources::TextOptions& options,
                            corpus::Content content, const std::string& label) {
  auto source = std::make_shared<TextSource>(options, label);
  RETURN_IF_ERROR(Annotate(label, source->Open(paths, content)));
  return source;
}

corpus::Content ContentOfTexts(const sources::TextOptions& options) {
  return options.labels ? corpus::Content::kLabelledTexts : corpus::Content::kTexts;
}

OpenedSource OpenTextOfJob(const SourceKind::Request& request) {
  const bool chats = request.keys.has_chat();
  const config::Source::Text& keys = chats ? request.keys.chat() : request.keys.text();
  sources::TextOptions options = request.text;
  ASSIGN_OR_RETURN(options.length, request.Length(keys.has_length(), keys.length()));
  return OpenTextSource({keys.path().begin(), keys.path().end()}, options,
                        chats ? corpus::Content::kChats : ContentOfTexts(options), request.labels("path"));
}

const bool kTextIsKnown = RegisterSource({"text", SourceKind::Content::kSequences, OpenTextOfJob});
const bool kChatIsKnown = RegisterSource({"chat", SourceKind::Content::kSequences, OpenTextOfJob});

}  // namespace

OpenedSource sources::Text(const std::vector<std::string>& paths, const TextOptions& options) {
  return OpenTextSource(paths, options, ContentOfTexts(options), "");
}

OpenedSource sources::Chat(const std::vector<std::string>& paths, const TextOptions& options) {
  return OpenTextSource(paths, options, corpus::Content::kChats, "");
}

}  // namespace sluice

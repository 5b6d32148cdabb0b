#include <set>

#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/config/job_file.h"
#include "test/fuzz/samples.h"
#include "test/fuzz/targets.h"
#include "test/job/files/scratch.h"

namespace sluice::fuzz {
namespace {

// What follows this in an input is an override.
constexpr std::string_view kOverride = "\n--set ";

absl::Status ParseJob(const std::string& bytes) {
  const std::vector<std::string> parts = absl::StrSplit(bytes, kOverride);
  ASSIGN_OR_RETURN(const JobFile file,
                   JobFile::Read(Overwrite("job.yaml", parts[0]), {parts.begin() + 1, parts.end()}));
  const std::string written = ToYaml(file.job);
  const absl::StatusOr<JobFile> again = JobFile::Read(Overwrite("job.yaml", written));
  if (!again.ok()) return Failed("the job as written out is refused: ", again.status().message());
  const std::string rewritten = ToYaml(again->job);
  return rewritten == written ? absl::OkStatus() : Failed("this job:\n", written, "is read as:\n", rewritten);
}

void AddKeys(const google::protobuf::Descriptor& section, std::set<std::string>& words) {
  for (int i = 0; i < section.field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *section.field(i);
    words.emplace(field.name());
    words.insert(absl::StrCat(field.name(), ": 1"));
    if (field.message_type() != nullptr) AddKeys(*field.message_type(), words);
    for (int j = 0; field.enum_type() != nullptr && j < field.enum_type()->value_count(); ++j) {
      words.emplace(field.enum_type()->value(j)->name());
    }
  }
}

std::string AsUtf16(std::string_view ascii) {
  std::string wide = "\xff\xfe";
  for (const char letter : ascii) wide += {letter, '\0'};
  return wide;
}

}  // namespace

Target JobFileTarget(const std::string& root) {
  std::set<std::string> words = {
      "&a ",     "*a",     "<<: *a", "<<: [*a, *a]", "[]",     "{}",  "- ",
      "? ",      ": ",     "\n  ",   "---\n",        "!!str ", "!x ", "|\n",
      ">-\n",    "#",      "'",      "\"\\0\"",      "\t",     "\r",  "null",
      "true",    "1e308",  "-0.5",   "8GiB",         "~/",     "../", "%YAML 1.2\n",
      "\\u00a0", "\u00a0", "//",     "```",          "=",      ".",   std::string(kOverride)};
  AddKeys(*config::Job::descriptor(), words);
  const std::string json = R"({"model": {"mlp": {"widths": [4, 2]}, "weights": "w.json"}, "steps": 1_000,
    "data": {"train": {"tensors": {"path": "d"}}, "batch": 2}, "optimizer": {"sgd": null}})";
  const std::string anchored = R"(model:
  onnx: {path: ~/m.onnx, train: &a ["a*", 'b']}
  freeze: *a
data:
  train: &source
    tokens: {path: "t.bin", length: 8, format: uint16}
  eval: {<<: *source}
  batch: 4  # A comment.
optimizer:
  adamw:
    betas:
      - 0.9
      - 0.95
  schedule: {step: {step_size: 2}}
parallel: {auto: true, memory_limit: 1.5GiB}
precision: bf16
)";
  return {.parse = ParseJob,
          .seeds = {ReadBytes(root + "/examples/fashion_mnist.yaml"), json, AsUtf16(json), anchored,
                    absl::StrCat(json, kOverride, "epochs=2", kOverride, "model.gpt2={layers: 2}")},
          .words = {words.begin(), words.end()},
          .mutate = &Mutator::Text};
}

}  // namespace sluice::fuzz

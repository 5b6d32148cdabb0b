// Holds the manual, the examples and the JSON Schema to job.proto.
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "job/config/job_file.h"
#include "job/config/json_schema.h"
#include "job/config/scalars.h"
#include "job/config/schema.h"
#include "nlohmann/json.hpp"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

using config::Field;
using ManualTest = ScratchTest;
using Texts = std::vector<std::string>;

void AddKeys(const config::SectionType& type, const std::string& section,
             std::map<std::string, const Field*>& keys) {
  for (const Field* field : config::FieldsOf(type)) {
    const std::string key = config::JoinKey(section, field->name());
    keys[key] = field;
    // A group's optimizers have the keys of the job's.
    if (field->message_type() != nullptr && section != "optimizer.groups")
      AddKeys(*field->message_type(), key, keys);
  }
}

std::map<std::string, const Field*> AllKeys() {
  std::map<std::string, const Field*> keys;
  AddKeys(*config::Job::descriptor(), "", keys);
  return keys;
}

// What stands between each `open` and the next `close`.
Texts Between(std::string_view text, std::string_view open, std::string_view close) {
  Texts found;
  for (size_t at = text.find(open); at != std::string_view::npos; at = text.find(open)) {
    text.remove_prefix(at + open.size());
    found.emplace_back(text.substr(0, text.find(close)));
    text.remove_prefix(std::min(text.size(), found.back().size() + close.size()));
  }
  return found;
}

Texts Code(std::string_view text) { return Between(text, "`", "`"); }

struct Row {
  std::string default_value;
  std::string meaning;
};

// The tables under "## Keys". A heading names the sections that the keys below it are in.
std::map<std::string, Row> DocumentedKeys(const std::string& root) {
  std::map<std::string, Row> rows;
  Texts sections = {""};
  const std::string chapter = Between(ReadBytes(root + "/docs/job_files.md"), "\n## Keys\n", "\n## ").at(0);
  for (const std::string_view line : absl::StrSplit(chapter, '\n')) {
    if (line.starts_with("### ")) sections = Code(line);
    if (!line.starts_with("| `")) continue;
    const Texts cells = absl::StrSplit(line, '|');
    for (const std::string& section : sections) {
      for (const std::string& name : Code(cells.at(1))) {
        const Row row{std::string(absl::StripAsciiWhitespace(cells.at(2))), cells.at(3)};
        EXPECT_TRUE(rows.emplace(config::JoinKey(section, name), row).second) << name << " has two rows";
      }
    }
  }
  return rows;
}

TEST_F(ManualTest, ListsEveryKeyAndNoOther) {
  const std::map<std::string, Row> rows = DocumentedKeys(start());
  const std::map<std::string, const Field*> keys = AllKeys();
  for (const auto& [key, field] : keys)
    EXPECT_TRUE(rows.contains(key) || field->message_type() != nullptr) << key << " has no row";
  for (const auto& [key, row] : rows) EXPECT_TRUE(keys.contains(key)) << key << " is not in job.proto";
}

TEST_F(ManualTest, GivesTheDefaultsAndChoices) {
  const std::map<std::string, Row> rows = DocumentedKeys(start());
  for (const auto& [key, field] : AllKeys()) {
    if (!rows.contains(key)) continue;
    SCOPED_TRACE(key);
    const Row& row = rows.at(key);
    const Texts words = absl::StrSplit(row.default_value, absl::ByAnyChar("`, "), absl::SkipEmpty());
    const std::string first = words.empty() ? "" : words[0];
    EXPECT_EQ(first == "required", config::IsRequired(*field));
    if (field->has_default_value()) {
      const std::optional<double> number = ParseNumber(first);
      const auto* empty =
          google::protobuf::MessageFactory::generated_factory()->GetPrototype(field->containing_type());
      EXPECT_EQ(number ? FormatNumber(*number) : first, config::ScalarText(*empty, *field));
    }
    if (field->enum_type() != nullptr) {
      const Texts listed = Code(row.default_value + row.meaning);
      const Texts choices = config::ChoicesOf(*field->enum_type());
      EXPECT_EQ(std::set(listed.begin(), listed.end()), std::set(choices.begin(), choices.end()));
    }
  }
}

TEST_F(ManualTest, EveryYamlBlockIsAJobOrPartOfOne) {
  Texts pages = {"README.md"};
  for (const std::string& name : ListFolder(start() + "/docs")) {
    if (name.ends_with(".md")) pages.push_back("docs/" + name);
  }
  int jobs = 0;
  for (const std::string& page : pages) {
    for (const std::string& block : Between(ReadBytes(start() + "/" + page), "```yaml", "```")) {
      const absl::Status status = JobFile::Parse(page, block).status();
      jobs += status.ok() ? 1 : 0;
      // The reader looks for missing keys last, when all that is there has passed.
      const bool whole = Mentions(block, {"\nmodel:", "\ndata:", "\noptimizer:"});
      const bool only_lacks = absl::StrContains(status.message(), ": missing key \"") ||
                              absl::StrContains(status.message(), " needs one of ");
      EXPECT_TRUE(status.ok() || (only_lacks && !whole)) << status << block;
    }
  }
  EXPECT_GT(jobs, 0);
}

TEST_F(ManualTest, EveryExampleIsAJobAndNamesTheSchema) {
  const Texts names = ListFolder(start() + "/examples");
  EXPECT_FALSE(names.empty());
  for (const std::string& name : names) {
    const std::string path = absl::StrCat(start(), "/examples/", name);
    if (!name.ends_with(".yaml")) continue;
    EXPECT_EQ(JobFile::Read(path).status(), absl::OkStatus());
    EXPECT_TRUE(ReadBytes(path).starts_with("# yaml-language-server: $schema=../docs/job.schema.json\n"))
        << name;
  }
}

TEST_F(ManualTest, TheJsonSchemaIsCurrent) {
  EXPECT_TRUE(ReadBytes(start() + "/docs/job.schema.json") == JobJsonSchema() + "\n")
      << "run ./sluice schema > docs/job.schema.json";
}

TEST(JsonSchemaTest, DescribesEveryKey) {
  using Json = nlohmann::json;
  const Json schema = Json::parse(JobJsonSchema());
  const auto of = [&](const std::string& key) {
    const Json* part = &schema;
    for (const auto name : absl::StrSplit(key, '.'))
      part = &(part->contains("items") ? part->at("items") : *part).at("properties").at(std::string(name));
    return *part;
  };
  for (const auto& [key, field] : AllKeys())
    EXPECT_NE(of(key).at("description"), "") << key << " needs a comment";

  EXPECT_EQ(schema.at("required"), Json::array({"model"}));
  EXPECT_EQ(of("optimizer.adamw.eps").at("default"), 1e-8);
  EXPECT_EQ(of("model.vit.dropout").at("exclusiveMaximum"), 1);
  EXPECT_EQ(of("model.mlp.widths").at("minItems"), 2);
  EXPECT_EQ(of("device").at("anyOf").at(0).at("enum"), Json::array({"auto", "cpu", "cuda"}));
  EXPECT_EQ(of("optimizer").at("oneOf").at(1).at("required"), Json::array({"adamw"}));
  EXPECT_EQ(of("optimizer.sgd").at("type"), Json::array({"object", "null"}));
  EXPECT_EQ(of("model.mlp").at("type"), Json::array({"object"})) << "it needs its widths";
}

}  // namespace
}  // namespace sluice

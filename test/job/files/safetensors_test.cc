// The files here are built byte by byte from the format's specification.
#include "job/files/safetensors.h"

#include "core/base/status.h"
#include "job/io/safetensors_file.h"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

using namespace std::string_literals;
using SafetensorsTest = ScratchTest;

std::string FileBytes(const std::string& header, const std::string& data) {
  std::string length(8, '\0');
  for (size_t i = 0; i < length.size(); ++i) length[i] = static_cast<char>(header.size() >> 8 * i);
  return length + header + data;
}

std::string Entry(std::string_view name, std::string_view dtype, std::string_view shape, int begin, int end) {
  return absl::StrCat("\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":[)",
                      begin, ",", end, "]}");
}

absl::Status Load(const std::string& bytes) { return LoadSafetensors(WriteBytes("w.st", bytes)).status(); }

absl::Status LoadEntries(const std::string& entries, size_t data_bytes) {
  return Load(FileBytes("{" + entries + "}", std::string(data_bytes, '\0')));
}

TEST_F(SafetensorsTest, LoadsNullMetadataScalarsEmptyTensorsAndHalvesAtOddOffsets) {
  const std::string header =
      absl::StrCat(R"({"__metadata__":null,)", Entry("byte", "U8", "[1]", 0, 1), ",",
                   Entry("scalar", "F32", "[]", 1, 5), ",", Entry("empty", "F32", "[0,3]", 5, 5), ",",
                   Entry("half", "F16", "[2]", 5, 9), ",", Entry("brain", "BF16", "[1]", 9, 11), "}");
  const std::string data = "\x07\x00\x00\xc0\x3f\x00\x3c\x00\xc1\x49\x40"s;
  const absl::StatusOr<Tensors> tensors = LoadSafetensors(WriteBytes("w.st", FileBytes(header, data)));
  ASSERT_TRUE(tensors.ok()) << tensors.status();
  EXPECT_EQ(tensors->size(), 5);
  EXPECT_EQ(tensors->at("scalar").shape(), Shape{});
  EXPECT_EQ(tensors->at("scalar").values<float>()[0], 1.5);
  EXPECT_EQ(tensors->at("empty").shape(), (Shape{0, 3}));
  EXPECT_EQ(tensors->at("half").At(0), 1);
  EXPECT_EQ(tensors->at("half").At(1), -2.5);
  EXPECT_EQ(tensors->at("brain").At(0), 3.140625);
}

TEST_F(SafetensorsTest, WritesPyTorchsFormatWithEveryTensorAligned) {
  const Tensors tensors = {{"a", Tensor::Of<uint8_t>({1}, {7})},
                           {"b", Tensor::Of<float>({}, {1.5})},
                           {"c", Tensor(DType::kI64, {0})}};
  ASSERT_TRUE(SaveSafetensors("w.st", tensors).ok());
  std::string header =
      R"({"__metadata__":{"format":"pt"},"a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
      R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[]},)"
      R"("c":{"data_offsets":[0,0],"dtype":"I64","shape":[0]}})";
  header.resize((header.size() + 7) / 8 * 8, ' ');
  EXPECT_EQ(ReadBytes("w.st"), FileBytes(header, "\x00\x00\xc0\x3f\x07"s));
  EXPECT_EQ(ListFolder("."), std::vector<std::string>{"w.st"});
  EXPECT_TRUE(Refuses(SaveSafetensors("w.st", {{"\xff", Tensor()}}), {"UTF-8"}));
  EXPECT_TRUE(Refuses(SaveSafetensors("w.st", {{"__metadata__", Tensor()}}), {"__metadata__"}));
}

TEST_F(SafetensorsTest, RefusesTensorsThatDoNotFillTheFile) {
  const std::string first = Entry("a", "F32", "[2]", 0, 8) + ",";
  EXPECT_TRUE(LoadEntries(first + Entry("b", "F32", "[1]", 8, 12), 12).ok());
  EXPECT_TRUE(
      Refuses(LoadEntries(first + Entry("b", "F32", "[1]", 4, 8), 8), {"w.st: ", R"("a" and "b" overlap)"}));
  EXPECT_TRUE(
      Refuses(LoadEntries(first + Entry("b", "F32", "[1]", 12, 16), 16), {"hole of 4 bytes", "\"b\""}));
  EXPECT_TRUE(Refuses(LoadEntries(first + Entry("b", "F32", "[1]", 8, 12), 11), {"cut short", "12", "11"}));
  EXPECT_TRUE(Refuses(LoadEntries(first + Entry("b", "F32", "[1]", 8, 12), 13), {"1 stray bytes"}));
}

TEST_F(SafetensorsTest, RefusesBadEntriesBeforeAllocating) {
  const std::pair<std::string, std::string_view> cases[] = {
      {Entry("a", "F32", "[3]", 0, 8), "F32[3] takes 12 bytes"},
      {Entry("a", "F8_E4M3", "[8]", 0, 8), "F8_E4M3 is not supported"},
      {Entry("a", "F32", "[-2]", 0, 8), "whole numbers"},
      {Entry("a", "F32", "[2]", 8, 0), "[begin,end]"},
      {Entry("a", "F32", "[4294967296,4294967296]", 0, 0), "too large"},
      {Entry("a", "F32", "[0,4294967296,4294967296]", 0, 0), "too large"},
      {R"("a":3)", "dtype"},
  };
  for (const auto& [entry, cause] : cases)
    EXPECT_TRUE(Refuses(LoadEntries(entry, 8), {"tensor \"a\"", cause}));
  EXPECT_TRUE(Refuses(
      LoadEntries(R"("a":{"dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000]})", 8),
      {"cut short"}));
}

TEST_F(SafetensorsTest, NamesWhatAnotherKindOfFileIs) {
  EXPECT_TRUE(Refuses(LoadSafetensors("none.st").status(), {"none.st", "No such file"}));
  EXPECT_TRUE(Refuses(LoadSafetensors(".").status(), {"folder"}));
  EXPECT_TRUE(Refuses(Load(""), {"too short"}));
  EXPECT_TRUE(Refuses(Load("PK\3\4 and the rest"), {R"(not a safetensors file: it starts with "PK\x03)"}));
  EXPECT_TRUE(Refuses(Load("version of a pointer"), {"starts with \"version "}));
  EXPECT_TRUE(Refuses(Load(std::string(20, '\xff')), {"not a safetensors file"}));
  EXPECT_TRUE(Refuses(Load(FileBytes("[1]", "")), {"not a JSON object"}));
  EXPECT_TRUE(Refuses(Load(FileBytes(std::string(100000, '['), "")), {"nests"}));
}

TEST_F(SafetensorsTest, EveryTruncationIsRefusedAndNoChangedByteCrashes) {
  const std::string whole = FileBytes("{" + Entry("a", "F32", "[1,2]", 0, 8) + "}", "12345678");
  for (size_t at = 0; at < whole.size(); ++at) {
    EXPECT_TRUE(Refuses(Load(whole.substr(0, at)), {"short"})) << at;
    for (const char byte : "9-\"[\xff"s) {
      const absl::Status status = Load(std::string(whole).replace(at, 1, 1, byte));
      EXPECT_TRUE(status.ok() || Refuses(status, {"w.st"})) << status;
    }
  }
}

TEST_F(SafetensorsTest, LoadsTheShardsOfAnIndex) {
  const Tensor one = Tensor::Of<float>({}, {1});
  const auto load = [](const std::string& map) {
    return LoadSafetensors(WriteBytes("m/index.json", R"({"metadata":{},"weight_map":{)" + map + "}}"));
  };
  EXPECT_TRUE(Refuses(load(R"("a":"1.st")").status(), {"m/1.st", "No such file"}));
  ASSERT_TRUE(SaveSafetensors("m/1.st", {{"a", one}, {"b", one}}).ok());
  ASSERT_TRUE(SaveSafetensors("m/2.st", {{"c", Tensor::Of<float>({}, {3})}}).ok());
  const absl::StatusOr<Tensors> all = load(R"("a":"1.st","b":"1.st","c":"2.st")");
  ASSERT_TRUE(all.ok()) << all.status();
  EXPECT_EQ(all->size(), 3);
  EXPECT_EQ(all->at("c").At(0), 3);
  EXPECT_TRUE(Refuses(load(R"("a":"2.st")").status(), {"2.st does not hold \"a\""}));
  EXPECT_TRUE(Refuses(load(R"("a":"1.st")").status(), {"1.st holds \"b\""}));
  EXPECT_TRUE(Refuses(load(R"("a":"../m/1.st")").status(), {"same folder"}));
}

// The local file system, except that one call fails.
class FlakyFiles final : public FileSystem {
 public:
  explicit FlakyFiles(size_t failing_call) : failing_call_(failing_call) {}

  absl::Status CreateFolder(const std::string& path) override { return Local().CreateFolder(path); }
  absl::Status Remove(const std::string& path) override { return Local().Remove(path); }
  absl::StatusOr<std::unique_ptr<OutputFile>> CreateFile(const std::string& path) override {
    RETURN_IF_ERROR(Call("create"));
    ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file, Local().CreateFile(path));
    return std::make_unique<File>(*this, std::move(file));
  }
  absl::Status Rename(const std::string& from, const std::string& to) override {
    RETURN_IF_ERROR(Call("rename"));
    return Local().Rename(from, to);
  }

  std::vector<std::string> calls;

 private:
  struct File final : OutputFile {
    File(FlakyFiles& files, std::unique_ptr<OutputFile> real) : files(files), real(std::move(real)) {}
    absl::Status Append(std::string_view bytes) override {
      RETURN_IF_ERROR(files.Call("append"));
      return real->Append(bytes);
    }
    absl::Status Seek(int64_t offset) override { return real->Seek(offset); }
    absl::Status Sync() override { return files.Call("sync"); }

    FlakyFiles& files;
    std::unique_ptr<OutputFile> real;
  };

  absl::Status Call(const std::string& name) {
    calls.push_back(name);
    return calls.size() == failing_call_ ? Failed("disk full") : absl::OkStatus();
  }

  size_t failing_call_;
};

TEST_F(SafetensorsTest, ASaveThatFailsAnywhereKeepsTheOldFile) {
  const Tensors tensors = {{"a", Tensor::Of<float>({}, {1})}};
  FlakyFiles sound(0);
  ASSERT_TRUE(SaveSafetensors("w.st", tensors, sound).ok());
  ASSERT_EQ(sound.calls, (std::vector<std::string>{"create", "append", "append", "sync", "rename"}));
  WriteBytes("w.st", "old");
  for (size_t call = 1; call <= sound.calls.size(); ++call) {
    FlakyFiles flaky(call);
    EXPECT_TRUE(Mentions(SaveSafetensors("w.st", tensors, flaky).message(), {"w.st", "disk full"}));
    EXPECT_EQ(ReadBytes("w.st"), "old");
    EXPECT_EQ(ListFolder("."), std::vector<std::string>{"w.st"});
  }
}

}  // namespace
}  // namespace sluice

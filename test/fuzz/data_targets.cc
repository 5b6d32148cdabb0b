// The targets for files of weights and of samples.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/base/status.h"
#include "job/data/column.h"
#include "job/data/sources/npy.h"
#include "job/files/safetensors.h"
#include "job/setup/model/job_model.h"
#include "test/fuzz/samples.h"
#include "test/fuzz/targets.h"
#include "test/job/files/scratch.h"

namespace sluice::fuzz {
namespace {

using Opened = absl::StatusOr<std::unique_ptr<Column>>;

std::string_view BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

// Every sample, as a job would check and read them.
absl::StatusOr<Tensor> ReadWhole(Opened opened) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Column> column, std::move(opened));
  RETURN_IF_ERROR(column->Load());
  column->CheckTokens(int64_t{1} << 32).IgnoreError();
  Tensor rows(DType::kF32, column->shape());
  std::vector<int64_t> samples(rows.size() == 0 ? 0 : column->samples());
  std::iota(samples.begin(), samples.end(), 0);
  RETURN_IF_ERROR(MustWork(column->Read(samples, rows)));
  return rows;
}

absl::Status ParseSafetensors(const std::string& bytes) {
  ASSIGN_OR_RETURN(const Tensors tensors, LoadSafetensors(Overwrite("weights", bytes)));
  absl::StatusOr<NamedColumns> columns = OpenTensorColumns("weights");
  RETURN_IF_ERROR(MustWork(columns.status()));
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    data += BytesOf(tensor);
    if (!tensor.shape().empty()) RETURN_IF_ERROR(MustWork(ReadWhole(std::move(columns->at(name))).status()));
  }
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), sizeof(header_bytes));
  if (std::ranges::is_permutation(data, bytes.substr(sizeof(header_bytes) + header_bytes)))
    return absl::OkStatus();
  return Failed("its tensors do not hold each byte of its data once");
}

void MutateSafetensors(Mutator& mutator, std::string& bytes) {
  const size_t end = bytes.rfind("}}");
  if (mutator.Below(8) == 0 || end == std::string::npos || end < sizeof(uint64_t))
    return mutator.Bytes(bytes);
  std::string header = bytes.substr(sizeof(uint64_t), end + 2 - sizeof(uint64_t));
  // Nearly any other change is refused. This one mostly is not, and moves the data off its alignment.
  if (mutator.Below(4) == 0) {
    header.insert(mutator.Below(header.size()), " ");
  } else {
    mutator.Text(header);
  }
  bytes = SafetensorsBytes(header, bytes.substr(end + 2));
}

std::string OneTensor(std::string_view name, std::string_view dtype, std::string_view shape, size_t bytes) {
  return SafetensorsBytes(absl::StrCat("{\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                                       R"(,"data_offsets":[0,)", bytes, "]}}"),
                          Repeated("\x7f\xff", bytes / 2));
}

absl::Status ParseShardIndex(const std::string& bytes) {
  ASSIGN_OR_RETURN(const Tensors tensors, LoadSafetensors(Overwrite("index.json", bytes)));
  const bool known = std::ranges::all_of(
      tensors, [](const auto& named) { return named.second.shape() == Shape{named.first == "a" ? 1 : 2}; });
  return known ? absl::OkStatus() : Failed("it gives a tensor that no shard holds");
}

// Gzip must change nothing.
absl::Status ParseIdx(const std::string& bytes) {
  const auto read = [](const std::string& content) {
    const absl::StatusOr<Tensor> images = ReadWhole(OpenIdxImages(Overwrite("idx", content)));
    return absl::IsInvalidArgument(images.status()) ? ReadWhole(OpenIdxLabels("idx")) : images;
  };
  const absl::StatusOr<Tensor> plain = read(bytes);
  if (bytes.starts_with("\x1f\x8b")) return plain.status();
  const absl::StatusOr<Tensor> packed = read(Gzipped(bytes));
  if (plain.status().code() == packed.status().code() &&
      (!plain.ok() || BytesOf(*plain) == BytesOf(*packed))) {
    return plain.status();
  }
  return Failed("plain and gzipped differ: ", plain.status().ToString(), "; ", packed.status().ToString());
}

// The first byte chooses the file's name, the width that the job gives, and the length of a sequence.
absl::Status ParseTokens(const std::string& bytes) {
  constexpr const char* kNames[] = {"tokens.bin", "tokens.txt", "tokens", "TOKENS.BIN"};
  constexpr std::optional<int64_t> kWidths[] = {std::nullopt, 1, 2, 4};
  const auto choice = static_cast<uint8_t>(bytes[0]);
  const std::string path =
      Overwrite(kNames[choice % 4], std::string_view(bytes).substr(bytes.empty() ? 0 : 1));
  const auto open = [&](bool targets) {
    return OpenTokenColumn(path, kWidths[choice / 4 % 4], 1 + choice / 16, targets);
  };
  ASSIGN_OR_RETURN(const std::unique_ptr<Column> checked, open(false));
  ASSIGN_OR_RETURN(const Tensor inputs, ReadWhole(open(false)));
  const absl::StatusOr<Tensor> targets = ReadWhole(open(true));
  RETURN_IF_ERROR(MustWork(targets.status()));
  if (!std::ranges::equal(inputs.values<float>().subspan(1),
                          targets->values<float>().first(inputs.size() - 1))) {
    return Failed("its targets are not its inputs, one further on");
  }
  // Text suits only the first.
  return checked->CheckTokens(256).ok() ? absl::OkStatus() : checked->CheckTokens(50257);
}

std::string WithLlmcHeader(int32_t magic, int32_t version, int32_t count, std::string_view tokens) {
  const int32_t header[256] = {magic, version, count};
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(header), sizeof(header)), tokens);
}

// The fuzzer changes the header as text, with the data after its end of line.
absl::Status ParseNpy(const std::string& bytes) {
  const size_t length = bytes.find('\n') + 1;
  const std::string preamble =
      std::string("\x93NUMPY\x01") + '\0' + static_cast<char>(length) + static_cast<char>(length >> 8);
  return ReadWhole(npy::OpenColumn(Overwrite("array.npy", preamble + bytes))).status();
}

absl::Status ParseModelConfig(const std::string& bytes) {
  Overwrite("config.json", bytes);
  ASSIGN_OR_RETURN(JobFile file,
                   JobFile::Parse("job", "model: {config: config.json}", JobFile::Use::kInference));
  ASSIGN_OR_RETURN(const JobModel model, JobModel::Open(file));
  return model.CheckWeights();
}

std::vector<std::string> JsonWords(std::vector<std::string> more) {
  more.insert(more.end(), {"null", "true", "[]", "{}", "[", "{", "\"", "\\", "\\u0000", "\\ud800", "1e999",
                           "0.5", "18446744073709551615", "\xff"});
  return more;
}

}  // namespace

Target SafetensorsTarget(const std::string& /*root*/) {
  const std::string several =
      R"({"__metadata__":{"format":"pt"},"a":{"dtype":"BOOL","shape":[2],"data_offsets":[0,2]},)"
      R"("b":{"dtype":"F32","shape":[],"data_offsets":[2,6]},)"
      R"("c":{"dtype":"I32","shape":[3,0],"data_offsets":[6,6]}})";
  return {.parse = ParseSafetensors,
          .seeds = {SafetensorsBytes(several, "\x01\x02wxyz"), OneTensor("a", "F16", "[2,1,2]", 8),
                    OneTensor("a", "I64", "[2]", 16), OneTensor("a", "U8", "[0,1]", 0)},
          .words = JsonWords({"F64", "BF16", "F8_E4M3", "PK\3\4", "version "}),
          .mutate = MutateSafetensors};
}

Target ShardIndexTarget(const std::string& /*root*/) {
  Overwrite("one", OneTensor("a", "F32", "[1]", 4));
  Overwrite("two", OneTensor("b", "F32", "[2]", 8));
  return {.parse = ParseShardIndex,
          .seeds = {R"({"metadata":{"total_size":12},"weight_map":{"a":"one","b":"two"}})"},
          .words = JsonWords({"index.json", ".", "..", "/", R"("b":"one")"}),
          .mutate = &Mutator::Text};
}

Target ModelConfigTarget(const std::string& /*root*/) {
  return {
      .parse = ParseModelConfig,
      .seeds =
          {R"({"model_type":"gpt2","n_layer":2,"n_head":2,"n_embd":8,"n_inner":null,"attn_pdrop":0.1})",
           R"({"model_type":"bert","architectures":["BertModel"],"id2label":{"0":"a","1":"b"},"pad_token_id":0})",
           R"({"model_type":"mixtral","num_local_experts":4,"output_router_logits":true,"sliding_window":4})",
           R"({"model_type": "qwen2", "num_hidden_layers": 2, "use_sliding_window": true, "sliding_window": 4,
               "layer_types": ["full_attention", "sliding_attention"]})",
           R"({"model_type": "llama", "rope_parameters": {"rope_type": "llama3", "factor": 8,
               "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 24}})"},
      .words = JsonWords(
          {"qwen3_moe", "vit", "resnet", "architecture", "model_args", "rope_scaling", "dtype", "-1"}),
      .mutate = &Mutator::Text};
}

Target NpyTarget(const std::string& /*root*/) {
  return {.parse = ParseNpy,
          .seeds = {"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 1), }\n12345678",
                    "{'descr': '|u1', 'fortran_order': False, 'shape': (3, 0), }\n"},
          .words = {"<f2", "<f8", "<i4", "<i8", "|b1", "True", "-1", ",", "4611686018427387904"},
          .mutate = &Mutator::Text};
}

Target IdxTarget(const std::string& /*root*/) {
  const std::string images = IdxBytes({2, 2, 3}, "abcdefghijkl");
  return {.parse = ParseIdx,
          .seeds = {images, Gzipped(images), Gzipped(images.substr(0, 6)) + Gzipped(images.substr(6)),
                    IdxBytes({3}, "\1\2\3"), IdxBytes({2, 0}, "", 0x0c), IdxBytes({1, 2}, "12345678", 0x0d),
                    IdxBytes({1, 1, 1, 1}, "12345678", 0x0e)},
          .max_allocation_bytes = 1 << 25};  // All that 4 KiB can unpack to, as floats.
}

Target TokensTarget(const std::string& /*root*/) {
  std::string wide;
  for (char id = 1; id <= 20; ++id) wide += {id, 1, 0, 0};
  return {.parse = ParseTokens,
          .seeds = {"\x12Some text,\nin lines.", "\x10" + wide.substr(0, 40), "\x2c" + wide,
                    "\x10" + WithLlmcHeader(20240520, 1, 40, wide),
                    "\x20" + WithLlmcHeader(20240801, 7, 20, wide)},
          .words = {"\x93NUMPY", "\x1f\x8b\x08", "PK\3\4"}};
}

}  // namespace sluice::fuzz

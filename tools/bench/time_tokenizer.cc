// Sluice's side of tokenizing.py. Fails unless each text gives the expected ids, and those the expected text.
#include <cstdio>
#include <ctime>
#include <fstream>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "job/tokenizer.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

double CpuMilliseconds() { return 1e3 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

absl::Status Measure(const std::string& tokenizer_path, const std::string& cases_path) {
  const nlohmann::json cases = nlohmann::json::parse(std::ifstream(cases_path));
  const std::vector<std::string> texts = cases["texts"];
  std::vector<std::vector<int32_t>> ids(texts.size());
  std::vector<std::string> decoded(texts.size());

  const double start = CpuMilliseconds();
  ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(tokenizer_path));
  const double loaded = CpuMilliseconds();
  for (size_t i = 0; i < texts.size(); ++i) {
    ASSIGN_OR_RETURN(ids[i], tokenizer.Encode(texts[i]));
  }
  const double encoded = CpuMilliseconds();
  for (size_t i = 0; i < texts.size(); ++i) decoded[i] = tokenizer.Decode(ids[i]);
  const double end = CpuMilliseconds();

  for (size_t i = 0; i < texts.size(); ++i) {
    const bool same_ids = cases["ids"][i] == ids[i];
    if (same_ids && cases["decoded"][i] == decoded[i]) continue;
    return Failed(same_ids ? "decoding differs" : "the ids differ", " for text ", i, ": ",
                  cases["texts"][i].dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 2000));
  }
  std::printf("{\"load_ms\": %g, \"step_ms\": %g, \"decode_ms\": %g}\n", loaded - start, encoded - loaded,
              end - encoded);
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: time_tokenizer TOKENIZER_JSON CASES_JSON\n");
    return 2;
  }
  const absl::Status status = sluice::Measure(argv[1], argv[2]);
  if (!status.ok()) std::fprintf(stderr, "time_tokenizer: %s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}

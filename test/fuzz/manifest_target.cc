#include <algorithm>

#include "core/base/status.h"
#include "job/checkpoint/manifest.h"
#include "test/fuzz/targets.h"

namespace sluice::fuzz {
namespace {

using checkpoint::Manifest;

// Assembles it as a restore would.
bool PartsHoldEachElementOnce(const Manifest::Variable& variable) {
  const Tensor whole(DType::kU8, variable.type.shape);
  int64_t held = 0;
  for (const Manifest::Part& part : variable.parts) {
    const Tensor ones(DType::kU8, checkpoint::ShapeOf(part.region));
    std::ranges::fill(ones.values<uint8_t>(), 1);
    checkpoint::CopyOverlap(part.region, ones, checkpoint::WholeRegion(whole.shape()), whole);
    held += ones.size();
  }
  return held == whole.size() && std::ranges::count(whole.values<uint8_t>(), 1) == held;
}

absl::Status ParseSealed(const std::string& text) {
  const absl::StatusOr<Manifest> manifest = checkpoint::ParseManifest(text);
  RETURN_IF_ERROR(manifest.status());
  constexpr int64_t kMaxAssembled = 1 << 16;
  for (const auto& [name, variable] : manifest->variables) {
    if (variable.type.size() <= kMaxAssembled && !PartsHoldEachElementOnce(variable)) {
      return Failed("the parts of ", name, " leave a gap or overlap");
    }
  }
  const std::string written = checkpoint::FormatManifest(*manifest);
  const absl::StatusOr<Manifest> again = checkpoint::ParseManifest(written);
  if (again.ok() && checkpoint::FormatManifest(*again) == written) return absl::OkStatus();
  return Failed("this does not read back as it is:\n", written);
}

// As it is, and with a checksum added, without which next to no input would get further.
absl::Status ParseManifest(const std::string& bytes) {
  const absl::Status status = ParseSealed(bytes);
  return absl::IsInvalidArgument(status) ? ParseSealed(checkpoint::SealManifest(bytes)) : status;
}

}  // namespace

Target ManifestTarget(const std::string& /*root*/) {
  const std::string start = "sluice checkpoint 1\nstep\t7\nfile\t0\t99\t0a1b2c3d\nfile\t1\t99\t0\n";
  return {.parse = ParseManifest,
          .seeds = {start + "note\tkey\ta\\nb\nvariable\ts\ti64\npart\t0\nvariable\te\tbool\t0\t3\n",
                    start + "variable\tw\tf32\t6\t2\npart\t0\t0:1,3:4\t0:2\npart\t1\t1:3,4:6\t0:2\n",
                    start + "file\t2\t9\t0\nfile\t3\t9\t0\nvariable\tw\tbf16\t2\t3\n"
                            "part\t0\t0:1\t0:1\npart\t1\t0:1\t1:3\npart\t2\t1:2\t0:1\npart\t3\t1:2\t1:3\n"},
          .words = {"0", "1", "2", "0:1", "1:2", "\t", "\\", "\\x", "\\u1234", "\\777", "f64", "crc32c"},
          .mutate = &Mutator::Text};
}

}  // namespace sluice::fuzz

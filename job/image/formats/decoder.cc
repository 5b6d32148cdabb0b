#include "job/image/decoder.h"

namespace sluice::image {

class Decoder::Impl {};
Decoder::Decoder(DecodeOptions /*options*/) {}
Decoder::~Decoder() = default;
absl::StatusOr<Size> Decoder::Open(std::string_view /*file*/) { return absl::UnimplementedError("Not built"); }
absl::StatusOr<Decoded> Decoder::Decode(Box /*box*/, int /*max_reduction*/) { return absl::UnimplementedError("Not built"); }

}  // namespace sluice::image

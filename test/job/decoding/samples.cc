#include "test/job/decoding/samples.h"

#include "job/files/safetensors.h"

namespace sluice::test {

const std::map<std::string, SampleImage>& SampleImages() {
  static const auto kSamples = [] {
    const Tensors tensors = LoadSafetensors("test/job/decoding/expected.safetensors").value();
    std::map<std::string, SampleImage> samples;
    for (const auto& [key, tensor] : tensors) {
      const size_t slash = key.find('/');
      SampleImage& sample = samples[key.substr(0, slash)];
      if (key.ends_with("/file")) {
        sample.file.assign(static_cast<const char*>(tensor.data()), tensor.bytes());
      } else {
        sample.expected[key.substr(slash + 1)] = tensor;
      }
    }
    return samples;
  }();
  return kSamples;
}

}  // namespace sluice::test

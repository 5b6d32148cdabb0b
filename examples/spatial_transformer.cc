// Classifies Fashion-MNIST's garments after each has been turned, scaled and moved at random on a larger
// canvas. One classifier is trained twice: on the canvas, and behind a spatial transformer (Jaderberg et al.,
// 2015), which learns from the labels alone where to look.
//
//   ./sluice launch --nproc-per-node 2 -- //examples:spatial_transformer examples/data/fashion-mnist
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <memory>
#include <random>
#include <stdexcept>

#include "sluice/sluice.h"

namespace {

namespace nn = sluice::nn;
using sluice::DType;
using sluice::Scope;
using sluice::Tensor;
using sluice::Value;

constexpr int64_t kSide = 28;
constexpr int64_t kPixels = kSide * kSide;
constexpr int64_t kCanvas = 48;
constexpr int64_t kBatch = 100;
constexpr int64_t kSteps = 1200;  // Two epochs.

// The bytes of a gzipped IDX file, after its header.
std::vector<uint8_t> ReadIdx(const std::string& path, int header_bytes, int64_t bytes) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  std::vector<uint8_t> data(bytes);
  if (!file || gzseek(file.get(), header_bytes, SEEK_SET) < 0 ||
      gzread(file.get(), data.data(), bytes) != bytes)
    throw std::runtime_error("cannot read " + std::to_string(bytes) + " bytes of data from " + path);
  return data;
}

class Garments {
 public:
  Garments(const std::string& prefix, int64_t count)
      : images_(ReadIdx(prefix + "-images-idx3-ubyte.gz", 16, count * kPixels)),
        labels_(ReadIdx(prefix + "-labels-idx1-ubyte.gz", 8, count)) {}

  int64_t batches() const { return std::ssize(labels_) / kBatch; }

  // It depends on `number` alone, so every rank and both models get the same.
  sluice::Tensors Batch(int64_t number) const {
    const int64_t first = number % batches() * kBatch;
    const Tensor image(DType::kU8, {kBatch, 1, kSide, kSide});
    const Tensor label(DType::kI64, {kBatch});
    std::copy_n(&images_[first * kPixels], image.size(), image.values<uint8_t>().begin());
    std::copy_n(&labels_[first], kBatch, label.values<int64_t>().begin());

    std::mt19937 random(number);
    const auto within = [&](float reach) { return std::uniform_real_distribution(-reach, reach)(random); };
    std::vector<float> poses;
    for (int64_t row = 0; row < kBatch; ++row) {
      const float angle = within(0.8F);
      const float scale = (1 + within(0.2F)) * kCanvas / kSide;
      const float cos = scale * std::cos(angle);
      const float sin = scale * std::sin(angle);
      poses.insert(poses.end(), {cos, -sin, within(0.6F), sin, cos, within(0.6F)});
    }
    return {{"image", image}, {"label", label}, {"pose", Tensor::Of({kBatch, 2, 3}, poses)}};
  }

 private:
  std::vector<uint8_t> images_;
  std::vector<uint8_t> labels_;
};

Value Warp(Value image, Value theta, int64_t side) {
  return nn::GridSample(image, nn::AffineGrid(theta, {image.dim(0), 1, side, side}));
}

Value Features(const Scope& scope, Value image) {
  const Value first = Relu(nn::Conv2d(scope / "conv1", image, 16, 5, {.stride = 2}));
  const Value second = nn::MaxPool2d(Relu(nn::Conv2d(scope / "conv2", first, 32, 3)), 2);
  return Relu(nn::Linear(scope / "fc", Flatten(second), 64));
}

// It begins by showing the whole canvas.
Value Transformer(const Scope& scope, Value canvas) {
  const Value identity = scope.Constant(Tensor::Of<float>({2, 3}, {1, 0, 0, 0, 1, 0}));
  const Value change = nn::Linear(scope / "theta", Features(scope / "locate", canvas), 6,
                                  {.bias = false, .weight_initializer = sluice::Initializer::Constant(0)});
  return Warp(canvas, Reshape(change * 0.1, {-1, 2, 3}) + identity, kSide);
}

double TrainAndTest(bool transformer, const Garments& train, const Garments& test,
                    const sluice::Cluster& cluster) {
  const sluice::Model model = [&](const Scope& scope, const sluice::Inputs& in) -> sluice::Outputs {
    // The pose only paints the canvas, which is all that the networks see.
    const Value canvas = Warp(Cast(in["image"], DType::kF32) / 255, in["pose"], kCanvas);
    const Value view = transformer ? Transformer(scope / "transformer", canvas) : canvas;
    const Value logits = nn::Linear(scope / "logits", Features(scope / "classify", view), 10);
    return {{"loss", CrossEntropy(logits, in["label"])}, {"correct", CountCorrect(logits, in["label"])}};
  };
  sluice::Program program =
      sluice::JobBuilder(model)
          .Input("image", {kBatch, 1, kSide, kSide}, DType::kU8)
          .Input("pose", {kBatch, 2, 3})
          .Input("label", {kBatch}, DType::kI64)
          .Minimize("loss", sluice::AdamW{.lr = 0.004}, sluice::CosineSchedule{kSteps, 50})
          .Prepare(sluice::Mode::kEvaluate, kBatch)
          .Compile(cluster)
          .value();
  for (int64_t step = 1; step <= kSteps; ++step) {
    const sluice::Results results = program.Step(train.Batch(step)).value();
    if (step % 300 == 0 && cluster.rank() == 0)
      std::cout << "step " << step << "  loss " << results.Number("loss").value() << "\n" << std::flush;
  }
  double correct = 0;
  // Later numbers than any in training, for poses of their own.
  for (int64_t batch = 1; batch <= test.batches(); ++batch)
    correct += program.Evaluate(test.Batch(kSteps + batch)).value().Number("correct").value();
  return correct / static_cast<double>(test.batches() * kBatch);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: spatial_transformer FOLDER_OF_FASHION_MNIST\n";
    return 2;
  }
  try {
    const std::string folder = argv[1];
    const Garments train(folder + "/train", 60000);
    const Garments test(folder + "/t10k", 10000);
    const sluice::Cluster cluster = sluice::Cluster::FromEnvironment();
    for (const bool transformer : {false, true}) {
      const double accuracy = TrainAndTest(transformer, train, test, cluster);
      if (cluster.rank() == 0)
        std::cout << (transformer ? "with" : "without") << " the transformer: accuracy " << accuracy << "\n";
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}

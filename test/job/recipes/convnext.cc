#include "test/job/recipes/convnext.h"

namespace sluice::test {
namespace {

Outputs ConvNext(const Scope& scope, const Inputs& in) {
  const auto norm = [](const Scope& own, Value x) { return nn::LayerNorm(own, x, {.eps = 1e-6}); };
  const auto norm2d = [&](const Scope& own, Value x) {
    return Transpose(norm(own, Transpose(x, {0, 2, 3, 1})), {0, 3, 1, 2});
  };
  Value x = norm2d(scope / "stem" / 1, nn::Conv2d(scope / "stem" / 0, in["input"], 4, 4, {.stride = 4}));
  for (int stage = 0; stage < 4; ++stage) {
    const int64_t width = stage < 2 ? 4 : 8;
    const Scope down = scope / "stages" / stage / "downsample";
    if (stage > 0) x = nn::Conv2d(down / 1, norm2d(down / 0, x), width, 2, {.stride = 2});
    const Scope block = scope / "stages" / stage / "blocks" / 0;
    Value y =
        Transpose(nn::Conv2d(block / "conv_dw", x, width, 3, {.padding = 1, .groups = width}), {0, 2, 3, 1});
    y = nn::Linear(block / "mlp.fc2",
                   nn::Gelu(nn::Linear(block / "mlp.fc1", norm(block / "norm", y), 4 * width)), width);
    x = DropPathOf(scope, stage, Transpose(y * block.Parameter("gamma", {width}, {}), {0, 3, 1, 2})) + x;
  }
  const Value logits = nn::Linear(scope / "head.fc", norm(scope / "head.norm", nn::GlobalAveragePool(x)), 6);
  return Classification(scope, logits, in["target"], {.label_smoothing = 0.1});
}

}  // namespace

void TrainConvNext(int ranks, const Parallel& layout, int64_t steps, bool resume, DeviceKind device) {
  const Tensors stored = Must(LoadSafetensors("files/convnext.safetensors"));
  const Tensor images(DType::kF32, {kConvNextBatch, 3, 32, 32});
  for (int64_t i = 0; i < images.size(); ++i)
    images.values<float>()[i] = stored.at("coarse").values<float>()[i / 128 * 8 + i % 32 / 4];
  const AdamW adamw{.lr = 4e-3, .eps = 1e-5, .weight_decay = 0.5};
  AdamW undecayed = adamw;
  undecayed.weight_decay = 0;
  JobBuilder job = CpuJob(ConvNext).Device(device).Minimize("loss", adamw).Average(0.7).Parallelize(layout);
  job.Group({"*.bias", "*.gamma", "*norm.*", "stem.1.*", "*.downsample.0.*"}, undecayed);
  OnRanks(ranks, [&](const Cluster& cluster) {
    const TrainerOptions::Data data{
        .train = sources::InMemory({{"input", images}, {"target", stored.at("target")}}),
        .batch = kConvNextBatch,
        .shuffle = false,
        .mixup = kMixup,
        .cutmix = kCutmix,
        .classes = 6};
    Must(Train(job,
               {.out = "out",
                .data = data,
                .steps = steps,
                .weights = "files/convnext.first.safetensors",
                .resume = resume,
                .overwrite = !resume},
               cluster));
  });
}

}  // namespace sluice::test

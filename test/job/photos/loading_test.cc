// Which samples reach the model, and in what form.
#include <cmath>
#include <map>
#include <mutex>
#include <set>

#include "job/planner/detailed_plan.h"
#include "job/setup/image_settings.h"
#include "test/job/photos/photo_job.h"
#include "test/job/sources/tar_bytes.h"

namespace sluice::test {
namespace {

using Images = std::map<int64_t, std::vector<double>>;

// By sample, read in `shares` parts of each batch as ranks would.
Images Epoch(const Dataset& data, int64_t epoch, int shares) {
  Images images;
  const Batches& batches = data.batches();
  const int64_t size = batches.batch / shares;
  for (int64_t step = epoch * batches.per_epoch(); step < (epoch + 1) * batches.per_epoch(); ++step) {
    for (int64_t first = 0; first < batches.batch; first += size) {
      const Tensors rows = data.NewRows(size);
      Must(data.Read(step, first, rows));
      const std::vector<double> values = ValuesOf(rows.at(kInput));
      auto next = values.begin();
      for (const int64_t sample : batches.Samples(step, first, size)) {
        images[sample].assign(next, next + std::ssize(values) / size);
        next += std::ssize(values) / size;
      }
    }
  }
  return images;
}

int CountEqual(const Images& a, const Images& b) {
  return std::ranges::count_if(a, [&](const auto& image) { return image.second == b.at(image.first); });
}

// Runs an epoch, and shows `see` what each call of `load` has filled.
void WatchLoading(const JobSetup& setup, const Cluster& cluster,
                  const std::function<void(const Tensors&)>& see) {
  Program program = Must(setup.Compile(setup.Builder(/*whole_run=*/false), cluster));
  for (int64_t step = 0; step < setup.train().batches().per_epoch(); ++step) {
    StepRequest request = setup.train().Request(step);
    request.load = [&see, load = request.load](int64_t first_row, const Tensors& rows) {
      absl::Status status = load(first_row, rows);
      see(rows);
      return status;
    };
    Must(program.Submit(request));
  }
  Must(program.Wait());
}

TEST_F(PhotoJob, ACropDependsOnTheSeedTheEpochAndTheSampleAlone) {
  for (const auto& [augment, image] : {std::pair("data.augment=crop_flip", "data.image.size=8"),
                                       std::pair("data.augment=crop_flip", "data.image.padding=4"),
                                       std::pair("data.augment=swin", "data.image.size=8")}) {
    const JobSetup one = Load({augment, image, "data.threads=1"});
    const JobSetup many = Load({augment, image, "data.threads=8", "data.batch=12", "data.shuffle=false"});
    const Images first = Epoch(one.train(), 0, 1);
    EXPECT_EQ(CountEqual(first, Epoch(many.train(), 0, 1)), 12);
    EXPECT_EQ(CountEqual(first, Epoch(many.train(), 0, 4)), 12);
    EXPECT_EQ(CountEqual(Epoch(one.train(), 1, 1), Epoch(many.train(), 1, 4)), 12);
    // Small images have so few crops that one may come again.
    EXPECT_LE(CountEqual(first, Epoch(one.train(), 1, 1)), 1);
    EXPECT_LE(CountEqual(first, Epoch(Load({augment, image, "seed=1"}).train(), 0, 1)), 1);
  }
}

TEST_F(PhotoJob, EvaluationIsNotAugmented) {
  const Images plain = Epoch(Load({"data.image.interpolation=bicubic"}).train(), 0, 1);
  EXPECT_EQ(CountEqual(plain, Epoch(*Load({kEvaluated, "data.augment=swin"}).eval(), 0, 1)), 12);
}

TEST_F(PhotoJob, APredictorGetsTheChannelsFirst) {
  const JobSetup setup = Load({"data.shuffle=false"});
  const Tensor planes = Must(setup.train().FirstRows(4)).at(kInput);
  ASSERT_EQ(planes.shape(), (Shape{4, 3, 8, 8}));
  // Sample 2, channel 1, row 3, column 5.
  EXPECT_EQ(planes.At(((2 * 3 + 1) * 8 + 3) * 8 + 5),
            Batch(setup.train(), 0).at(kInput).At(((2 * 8 + 3) * 8 + 5) * 3 + 1));
}

TEST_F(PhotoJob, ThreadsAndRanksDoNotChangeTraining) {
  const Tensors expected = Trained({"data.augment=swin", "data.threads=1"});
  EXPECT_TRUE(Near(Trained({"data.augment=swin", "data.threads=8"}), expected, 0));
  EXPECT_TRUE(Near(Trained({"data.augment=swin", "data.threads=8"}, 4), expected, 1e-5));
  EXPECT_FALSE(Near(Trained({}), expected, 1e-3));
}

TEST_F(PhotoJob, NoSampleIsLostOrRepeatedOverRanks) {
  // Each image's grey level is its label.
  std::string shards[2];
  std::multiset<int64_t> all;
  for (int label = 0; label < 13; ++label) {
    WriteBytes(absl::StrCat("grey/", 10 + label, "/x.bmp"), GreyBmp(label));
    shards[label / 9] += TarSample(absl::StrCat("k", label), label, GreyBmp(label));
    all.insert(label);
  }
  for (const int i : {0, 1}) WriteBytes(absl::StrCat("s", i, ".tar"), shards[i] + TarEnd());
  for (const char* source :
       {"data.train={image_folder: {path: grey}}", "data.train={webdataset: {shards: 's{0..1}.tar'}}"}) {
    std::mutex mutex;
    std::multiset<int64_t> seen;
    OnRanks(3, [&](const Cluster& cluster) {
      const JobSetup setup =
          Load({source, "model.mlp.widths=[192, 13]", "data.drop_last=false", "data.threads=2",
                "data.image.mean=[0]", "data.image.std=[1]", "parallel.micro_batches=2"},
               cluster);
      WatchLoading(setup, cluster, [&](const Tensors& rows) {
        const std::lock_guard lock(mutex);
        int64_t row = 0;
        for (const int64_t label : rows.at(kTarget).values<int64_t>()) {
          EXPECT_NEAR(rows.at(kInput).At(192 * row++) * 255, label, 1e-3);
          seen.insert(label);
        }
      });
    });
    EXPECT_EQ(seen, all) << source;
  }
  EXPECT_TRUE(Refused(Train({"data.train={webdataset: {shards: s0.tar}}"}),
                      {"s0.tar", "k3.jpg has the label 3", "3 classes"}));
}

TEST_F(PhotoJob, OnlyThePipelinesFirstStageGetsImages) {
  const Overrides overrides{"model.mlp.widths=[192, 8, 8, 3]", "parallel.micro_batches=2"};
  Overrides staged = overrides;
  staged.emplace_back("parallel.pipeline=3");
  std::vector<std::set<std::string>> loaded(3);
  OnRanks(3, [&](const Cluster& cluster) {
    WatchLoading(Load(staged, cluster), cluster, [&](const Tensors& rows) {
      for (const auto& [name, tensor] : rows) loaded[cluster.rank()].insert(name);
    });
  });
  EXPECT_EQ(loaded, (std::vector<std::set<std::string>>{{kInput}, {}, {kTarget}}));

  // The last stage must still learn which images the first could not read.
  WriteBytes("photos/b/1.bmp", "not an image");
  Overrides alone = overrides;
  for (Overrides* each : {&alone, &staged}) each->emplace_back("data.image.skip_unreadable=true");
  EXPECT_TRUE(Near(Trained(staged, 3), Trained(alone), 1e-6));
}

TEST_F(PhotoJob, ThePlanConvertsNoImages) {
  const auto kernels = [](const Overrides& overrides) {
    return Must(Must(JobSetup::Open({"job.yaml", overrides})).Plan(1, /*keep_plans=*/false)).summary.kernels;
  };
  // Arrays come with their channels first, which costs one kernel.
  Must(SaveSafetensors("arrays.st",
                       {{kInput, Noise("x", {4, 3, 8, 8})}, {kTarget, Tensor(DType::kI64, {4})}}));
  const int64_t arrays =
      kernels({kResNet, "model.resnet.classes=3", "data={train: {tensors: {path: arrays.st}}, batch: 4}"});
  EXPECT_EQ(kernels({kResNet, "data.augment=swin"}), arrays - 1);
}

TEST_F(PhotoJob, AGpuNormalisesInOneKernel) {
  for (const char* precision : {"precision=f32", "precision=bf16"}) {
    const JobOptions options{"job.yaml", {kResNet, "device=cuda", "data.augment=swin", precision}};
    const std::string listing =
        Must(Must(JobSetup::Open(options)).Plan(1, /*keep_plans=*/false)).summary.listing;
    // It reads the bytes where they lie, and is the only kernel to write images.
    EXPECT_EQ(Occurrences(listing, "elementwise(u8[4,3,8,8]{0,2,3,1}"), 1) << listing;
    EXPECT_EQ(Occurrences(listing, "[4,3,8,8]{0,2,3,1}) {"), 1) << listing;
  }
}

TEST_F(PhotoJob, EvaluationKeepsTheTrainingClassesInTheOrderOfStrings) {
  WritePhotos("train", {"2", "10", "c", ".ipynb_checkpoints"}, 2);
  for (const char* junk : {".DS_Store", "c/._x.jpg", "c/Thumbs.db", "c/x.gif"})
    WriteBytes(absl::StrCat("train/", junk), "junk");
  WritePhotos("val", {"10", "c"}, 1);
  const Overrides overrides{"data.train.image_folder.path=train", "data.eval={image_folder: {path: val}}"};
  const JobSetup setup = Load(overrides);
  EXPECT_EQ(setup.train().batches().samples, 6);
  EXPECT_EQ(ValuesOf(Batch(*setup.eval(), 0).at(kTarget)), (std::vector<double>{0, 2}));
  Must(Train(overrides, 2));
  EXPECT_EQ(Occurrences(printed(), "x.gif"), 1) << printed();
  WritePhotos("val", {"d"}, 1);
  EXPECT_TRUE(Refused(Train(overrides), {"data.eval.image_folder.path", "val/d"}));
}

TEST_F(PhotoJob, TheRecipeFollowsTheKeysAndTheModel) {
  using image::Filter;
  using Kind = image::Recipe::Kind;
  const auto recipe = [](Overrides overrides, Mode mode) {
    overrides.insert(overrides.begin(), {kResNet, "data.image=null"});
    const JobSetup setup = Must(JobSetup::Open({"job.yaml", overrides}));
    const image::Recipe all = Must(RecipeOf(setup.file(), setup.model(), mode));
    return std::tuple(all.kind, all.size.width, all.resize, all.filter);
  };
  EXPECT_EQ(recipe({}, Mode::kTrain), std::tuple(Kind::kCentreCrop, 224, 256, Filter::kBilinear));
  EXPECT_EQ(recipe({"data.augment=swin"}, Mode::kTrain), std::tuple(Kind::kSwin, 224, 256, Filter::kBicubic));
  EXPECT_EQ(recipe({"data.augment=swin", "data.image.size=384"}, Mode::kEvaluate),
            std::tuple(Kind::kCentreCrop, 384, 438, Filter::kBicubic));
  EXPECT_EQ(recipe({"data.augment=crop_flip", "data.image={size: 32, resize: 32, padding: 4}"}, Mode::kTrain),
            std::tuple(Kind::kPadFlip, 32, 32, Filter::kBilinear));
  EXPECT_EQ(recipe({"data.augment=crop_flip", "model={vit: {layers: 1, image_size: 112}}"}, Mode::kTrain),
            std::tuple(Kind::kCropFlip, 112, 128, Filter::kBilinear));
}

TEST_F(PhotoJob, IdxImagesArePaddedWithBlackAndThenNormalised) {
  std::string pixels;
  for (int i = 0; i < 64; ++i) pixels += {1, 2, 3, 4, 5, 6};
  WriteBytes("x", IdxBytes({64, 2, 3}, pixels));
  WriteBytes("y", IdxBytes({64}, std::string(64, 0)));
  const JobSetup setup =
      Load({"model.mlp.widths=[6, 2]",
            "data={train: &s {idx: {images: x, labels: y}}, eval: *s, batch: 64, augment: crop_flip}",
            "data.image={padding: 1, mean: [0.5], std: [0.25]}"});
  const auto levels = [](const Dataset& data, int64_t epochs) {
    std::set<std::vector<double>> images;
    for (int64_t epoch = 0; epoch < epochs; ++epoch) {
      for (auto [sample, image] : Epoch(data, epoch, 1)) {
        for (double& value : image) value = std::abs(std::round((value * 0.25 + 0.5) * 255));
        images.insert(image);
      }
    }
    return images;
  };
  EXPECT_EQ(levels(*setup.eval(), 1), (std::set<std::vector<double>>{{1, 2, 3, 4, 5, 6}}));
  const std::set<std::vector<double>> shifted = levels(setup.train(), 4);
  EXPECT_EQ(shifted.size(), 3 * 3 * 2);
  EXPECT_TRUE(shifted.contains({5, 6, 0, 0, 0, 0}));
  EXPECT_TRUE(shifted.contains({0, 0, 0, 2, 1, 0}));
}

TEST_F(PhotoJob, KeysThatCannotBeHonouredAreRefused) {
  WriteBytes("x", IdxBytes({4, 12, 16}, std::string(4 * 192, 1)));
  WriteBytes("y", IdxBytes({4}, std::string(4, 0)));
  const std::string idx = "data={train: {idx: {images: x, labels: y}}, batch: 4}";
  const std::string synthetic = "data={train: {synthetic: {}}, batch: 4}";
  const std::pair<Overrides, std::vector<std::string>> cases[] = {
      {{"data.image.padding=2"}, {"data.image.padding", "crop_flip"}},
      {{"data.image.resize=7"}, {"data.image.resize", "at least", "8"}},
      {{"data.image.mean=[0, 1]"}, {"data.image.mean", "2 values"}},
      {{"data.image.size=9"}, {"model.mlp.widths", "243"}},
      {{"loss=mse"}, {"mse needs targets shaped like", "i64[12]"}},
      {{kResNet, "model.resnet.channels=1"}, {"model.resnet", "3 channels"}},
      {{"model={gpt2: {layers: 1}}"}, {"model.gpt2", "3 channels"}},
      {{"model={vit: {layers: 1}}"}, {"data.image.size", "224x224"}},
      {{"data.eval={idx: {images: x, labels: y}}"}, {"data.eval", "mixed"}},
      {{idx, "data.augment=swin"}, {"data.augment", "not for data.train.idx"}},
      {{idx, "data.threads=2"}, {"data.threads"}},
      {{idx, "data.image.size=8"}, {"data.image.size"}},
      {{idx, "data.image.skip_unreadable=true"}, {"data.image.skip_unreadable"}},
      {{idx, "data.image.padding=2"}, {"data.image.padding"}},
      {{idx, "data.image.std=[1, 1, 1]"}, {"data.image.std", "3 values"}},
      {{synthetic, "data.augment=crop_flip"}, {"data.augment", "data.train.synthetic"}},
      {{synthetic, "data.image.mean=[0]"}, {"data.image.mean"}},
      {{synthetic, "loss=mse", "label_smoothing=0.1"}, {"label_smoothing", "mse"}}};
  for (const auto& [overrides, parts] : cases)
    EXPECT_TRUE(Refused(JobSetup::Open({"job.yaml", overrides}).status(), parts)) << overrides.back();
  // The filled-in job spells out defaults, and must run as it is.
  Must(Train({idx, "data.threads=1", "data.image.mean=[0.5]"}));
  Must(JobSetup::Open({"out/job.yaml"}));
}

}  // namespace
}  // namespace sluice::test

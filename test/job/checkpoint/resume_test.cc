// A run that is saved and restored goes on as if it had never stopped, or is refused.
#include <cstdlib>

#include "job/checkpoint/manifest.h"
#include "test/job/checkpoint/runs.h"

namespace sluice::test {
namespace {

using Resume = ScratchTest;

// The losses after step `from`, and the last weights.
Tensors Finish(Program& program, const Example& example, int from, int to) {
  Tensors all = Steps(program, example, from, to);
  all.merge(Must(program.Weights()));
  return all;
}

void SaveAfter(int steps, const Example& example) {
  Program program = Compiled(example);
  Steps(program, example, 0, steps);
  Must(program.Save("saved"));
}

Example ConvExample() {
  JobBuilder job = CpuJob([](const Scope& scope, const Inputs& in) -> Outputs {
    const Value x = Relu(nn::BatchNorm(scope / "bn", nn::Conv2d(scope / "conv", in["x"], 4, 3)));
    const Value logits = nn::Linear(scope / "fc", nn::Dropout(scope, Flatten(x), 0.3), 10);
    // Large enough to overflow f16 at first, so that the scale moves.
    return {{"loss", CrossEntropy(logits, in["y"]) * 50}};
  });
  job.Input("x", {6, 3, 5, 5}).Input("y", {6}, DType::kI64).ClipGradients(1).Timeout(60);
  job.Minimize("loss", AdamW{.lr = 0.01}, CosineSchedule{.total_steps = 20, .warmup_steps = 3});
  return {job, {{"x", Noise("x", {6, 3, 5, 5})}, {"y", Labels("y", 6)}}};
}

TEST_F(Resume, SevenStepsAndThirteenGiveTheBitsOfTwenty) {
  for (const Precision precision : {Precision::kF32, Precision::kF16}) {
    Example example = ConvExample();
    example.job.MixedPrecision(precision);
    for (const int ranks : {1, 2}) {
      OnRanks(ranks, [&](const Cluster& cluster) {
        Program undisturbed = Compiled(example, cluster);
        Steps(undisturbed, example, 0, 7);
        const Tensors expected = Finish(undisturbed, example, 7, 20);

        Program first = Compiled(example, cluster);
        Steps(first, example, 0, 7);
        Must(first.Save("saved"));
        // While it is being written.
        EXPECT_TRUE(Near(Finish(first, example, 7, 20), expected, 0));
        Must(first.Wait());

        Program second = Compiled(example, cluster);
        EXPECT_EQ(Restored(second).step, 7);
        EXPECT_TRUE(Near(Finish(second, example, 7, 20), expected, 0));
        if (precision != Precision::kF16) return;
        const double scale = Must(Must(second.Step(example.inputs)).Number("loss_scale"));
        EXPECT_LT(scale, 65536);
        EXPECT_EQ(scale, Must(Must(undisturbed.Step(example.inputs)).Number("loss_scale")));
      });
    }
  }
}

TEST_F(Resume, TheScheduleGoesOn) {
  const Example example =
      MlpExample(5, 0, Sgd{.lr = 0.1}, CosineSchedule{.total_steps = 100, .warmup_steps = 10});
  SaveAfter(30, example);
  Program program = Compiled(example);
  EXPECT_EQ(Restored(program).step, 30);
  Steps(program, example, 30, 55);
  EXPECT_NEAR(Must(Must(program.Step(example.inputs)).Number("lr")), 0.05, 1e-7);
}

TEST_F(Resume, EachLayoutContinuesFromTwoDataRanksAndBack) {
  const Example example =
      Gpt2Example({.layers = 2, .heads = 3, .width = 12, .context = 5, .vocab = 11, .dropout = 0.1}, 6);
  Program undisturbed = Compiled(example);
  const Tensors losses = Steps(undisturbed, example, 0, 20);
  const std::pair<int, Parallel> layouts[] = {{2, {}},
                                              {1, {}},
                                              {2, {}},
                                              {3, {}},
                                              {2, {}},
                                              {2, {.pipeline = 2, .micro_batches = 2}},
                                              {2, {}},
                                              {4, {.tensor = 2, .shard = Shard::kParameters}},
                                              {3, {.tensor = 3}},
                                              {2, {}}};
  int step = 0;
  for (const auto& [ranks, parallel] : layouts) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program = Compiled(example, cluster, parallel);
      EXPECT_EQ(Must(program.Restore("saved")).value_or(Checkpoint()).step, step);
      for (const auto& [name, loss] : Steps(program, example, step, step + 2))
        EXPECT_NEAR(loss.At(0), losses.at(name).At(0), 1e-4) << name;
      Must(program.Save("saved"));
    });
    step += 2;
  }
  Program last = Compiled(example);
  EXPECT_EQ(Restored(last).step, 20);
  EXPECT_TRUE(Near(Must(last.Weights()), Must(undisturbed.Weights()), 1e-4));
}

TEST_F(Resume, ReplicasShareTheWritingOfOneCopy) {
  OnRanks(2, [](const Cluster& cluster) {
    Program program = Compiled(MlpExample(), cluster);
    Must(program.Save("saved"));
  });
  ASSERT_EQ(ListFolder("saved/step-0"), (Names{"manifest.txt", "rank-0.safetensors", "rank-1.safetensors"}));
  std::vector<int64_t> elements;
  for (const char* file : {"saved/step-0/rank-0.safetensors", "saved/step-0/rank-1.safetensors"}) {
    elements.push_back(0);
    for (const auto& [name, tensor] : Must(LoadSafetensors(file))) elements.back() += tensor.size();
  }
  // Each parameter with its two moments, and the step.
  EXPECT_EQ(elements[0] + elements[1], 3 * (3 * 5 + 5 + 5 * 10 + 10) + 1);
  EXPECT_LE(std::abs(elements[0] - elements[1]), 5 * 10);
}

TEST_F(Resume, FilesHoldPlainLayouts) {
  Program program = Compiled(ConvExample());
  Must(program.Save("saved"));
  Must(program.Wait());
  EXPECT_EQ(ValuesOf(Must(LoadSafetensors("saved/step-0/rank-0.safetensors")).at("conv.weight")),
            ValuesOf(Must(program.Weights()).at("conv.weight")));
}

TEST_F(Resume, NotesComeBackAndTheCallerIsTold) {
  const Notes notes{{"", ""},
                    {"odd\tkey", std::string("a\n\"\\\0\xff"
                                             "7",
                                             7)}};
  Names saved;
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Compiled(MlpExample(), cluster);
    EXPECT_FALSE(Must(program.Restore("saved")).has_value());
    Must(program.Save("saved",
                      {.notes = notes, .saved = [&](const std::string& path) { saved.push_back(path); }}));
    EXPECT_EQ(Restored(program).notes, notes);
  });
  EXPECT_EQ(saved, Names{"saved/step-0"});
}

TEST_F(Resume, AJobThatDoesNotFitIsRefusedWithTheDifference) {
  SaveAfter(2, MlpExample());
  const auto refused = [](const Example& example, const Names& parts) {
    OnRanks(2, [&](const Cluster& cluster) {
      Program program = Compiled(example, cluster);
      const Tensors before = Must(program.Weights());
      EXPECT_TRUE(Refused(program.Restore("saved").status(), parts));
      EXPECT_TRUE(Near(Must(program.Weights()), before, 0));
    });
  };
  refused(MlpExample(7), {"saved/step-2", "fc1.weight was saved as f32[5,3] but is now f32[7,3]"});
  refused(ConvExample(), {"only in the job: bn.bias", "4 only in the checkpoint: fc1.bias"});
  Example other = MlpExample(5, 0, Sgd{.momentum = 0.9});
  refused(other, {"optimizer, which keeps momentum", "has exp_avg and exp_avg_sq"});
  other = MlpExample();
  other.job.Freeze("fc1.*");
  refused(other, {"trains other parameters", "only in the checkpoint: optimizer/exp_avg/fc1.bias"});
}

TEST_F(Resume, ThePrecisionMayChange) {
  const Example plain = MlpExample();
  Example half = plain;
  half.job.MixedPrecision(Precision::kF16);
  Program undisturbed = Compiled(plain);
  Steps(undisturbed, plain, 0, 5);
  SaveAfter(5, plain);

  // AdamW's bias correction would be far off if f16's count of updates began at 0.
  Program scaled = Compiled(half);
  Restored(scaled);
  EXPECT_TRUE(Mentions(scaled.notices().back(), {"loss scale starts afresh"}));
  EXPECT_TRUE(Near(Finish(scaled, half, 5, 8), Finish(undisturbed, plain, 5, 8), 2e-3));
  Must(scaled.Save("saved"));
  EXPECT_EQ(Must(Must(scaled.Step(half.inputs)).Number("loss_scale")), 65536);
  Must(scaled.Wait());

  Program back = Compiled(plain);
  EXPECT_EQ(Restored(back).step, 8);
  EXPECT_TRUE(Mentions(back.notices().back(), {"loss scale is dropped"}));
  EXPECT_TRUE(Near(Finish(back, plain, 8, 11), Finish(undisturbed, plain, 8, 11), 2e-3));
}

TEST_F(Resume, DropoutThatIsAddedDrawsThatStepsMasks) {
  // With no learning, both runs have the same weights at every step.
  const Example without = MlpExample(5, 0, Sgd{.lr = 0});
  const Example with = MlpExample(5, 0.5, Sgd{.lr = 0});
  SaveAfter(4, without);
  Program undisturbed = Compiled(with);
  Steps(undisturbed, with, 0, 4);
  Program program = Compiled(with);
  Restored(program);
  EXPECT_TRUE(Near(Steps(program, with, 4, 6), Steps(undisturbed, with, 4, 6), 0));
  Must(program.Save("saved"));
  Must(program.Wait());
  Program plain = Compiled(without);
  EXPECT_EQ(Restored(plain).step, 6);
}

TEST_F(Resume, AJobThatDoesNotTrainTakesTheWeights) {
  Example example = MlpExample();
  Program trained = Compiled(example);
  Steps(trained, example, 0, 2);
  Must(trained.Save("saved"));
  Must(trained.Wait());
  example.job = CpuJob([](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"y", nn::Linear(scope / "fc2", nn::Linear(scope / "fc1", in["x"], 5), 10)}};
  });
  Program program = Must(example.job.Input("x", {6, 3}).Compile());
  Restored(program);
  EXPECT_TRUE(Near(Must(program.Weights()), Must(trained.Weights()), 0));
  EXPECT_TRUE(Refused(program.Save("saved"), {"does not train"}));
}

TEST_F(Resume, ALaterFormatIsRefusedNotSkipped) {
  SaveAfter(1, MlpExample());
  const std::string start = "sluice checkpoint 1\nstep\t2\n";
  const std::pair<std::string, std::string> cases[] = {
      {"sluice checkpoint 2\nanything\n", "format version 2"},
      {start + "variable\tw\tf8\t0\n", "\"f8\" is not a type"},
      {start + "codec\tzstd\n", "line 3: \"codec"},
      {start + "file\t0\t9\t0\tmore\n", "line 3: \"file"}};
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Compiled(MlpExample(), cluster);
    for (const auto& [lines, reason] : cases) {
      if (cluster.rank() == 0) WriteBytes("saved/step-2/manifest.txt", checkpoint::SealManifest(lines));
      Must(cluster.Agree(absl::OkStatus()));
      EXPECT_TRUE(Refused(program.Restore("saved").status(), {"step-2", "undamaged", reason}));
    }
  });
}

TEST_F(Resume, AnUndamagedFileThatCannotBeReadIsRefusedNotSkipped) {
  for (const int step : {1, 2}) SaveAfter(step, MlpExample());
  checkpoint::Manifest manifest = Must(checkpoint::ParseManifest(ReadBytes("saved/step-2/manifest.txt")));
  WriteBytes("saved/step-2/rank-0.safetensors", "123456789");
  manifest.files.at(0) = {.bytes = 9, .crc = 0xe3069283};
  WriteBytes("saved/step-2/manifest.txt", checkpoint::FormatManifest(manifest));
  EXPECT_TRUE(Refused(Compiled(MlpExample()).Restore("saved").status(), {"step-2/rank-0.safetensors"}));
}

TEST_F(Resume, RanksMustAgreeOnBeingDeterministic) {
  OnRanks(2, [](const Cluster& cluster) {
    EXPECT_TRUE(Refused(MlpExample().job.Deterministic(cluster.rank() == 1).Compile(cluster).status(),
                        {"rank 0 has deterministic: false", "rank 1 has deterministic: true"}));
  });
}

}  // namespace
}  // namespace sluice::test

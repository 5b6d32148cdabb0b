// Whatever goes wrong with a save or its files, a whole checkpoint is left, and is found.
#include <sys/inotify.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <future>
#include <limits>
#include <thread>

#include "core/base/status.h"
#include "job/checkpoint/saver.h"
#include "test/comm/child_process.h"
#include "test/job/checkpoint/runs.h"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;

// While it lives, each write of a save first calls `hook`, which may fail or block it.
class HookedFiles final : public FileSystem {
 public:
  using Hook = std::function<absl::Status(std::string_view action, const std::string& path)>;

  explicit HookedFiles(Hook hook) : hook_(std::move(hook)) { checkpoint::Saver::WriteThrough(*this); }
  ~HookedFiles() override { checkpoint::Saver::WriteThrough(Local()); }

  absl::Status CreateFolder(const std::string& path) override {
    RETURN_IF_ERROR(hook_("make", path));
    return Local().CreateFolder(path);
  }
  absl::StatusOr<std::unique_ptr<OutputFile>> CreateFile(const std::string& path) override {
    RETURN_IF_ERROR(hook_("create", path));
    ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> real, Local().CreateFile(path));
    return std::make_unique<File>(hook_, path, std::move(real));
  }
  absl::Status Rename(const std::string& from, const std::string& to) override {
    RETURN_IF_ERROR(hook_("rename to", to));
    std::error_code error;
    fs::rename(from, to, error);  // Without the sync, which only takes time here.
    return error ? Failed(error.message()) : absl::OkStatus();
  }
  absl::Status Remove(const std::string& path) override {
    RETURN_IF_ERROR(hook_("remove", path));
    return Local().Remove(path);
  }

 private:
  struct File final : OutputFile {
    File(const Hook& hook, std::string path, std::unique_ptr<OutputFile> real)
        : hook(hook), path(std::move(path)), real(std::move(real)) {}
    absl::Status Append(std::string_view bytes) override {
      RETURN_IF_ERROR(hook("write", path));
      return real->Append(bytes);
    }
    absl::Status Seek(int64_t offset) override { return real->Seek(offset); }
    absl::Status Sync() override { return hook("sync", path); }

    const Hook& hook;
    std::string path;
    std::unique_ptr<OutputFile> real;
  };

  Hook hook_;
};

class Saving : public ScratchTest {
 protected:
  // Trains the fixture's program up to this step, and saves it.
  void SaveAt(int step, int keep) {
    Steps(program_, example_, std::exchange(step_, step), step);
    Must(program_.Save("saved", {.keep = keep}));
    Must(program_.Wait());
  }
  Checkpoint Restore() {
    Checkpoint checkpoint = Restored(program_);
    step_ = static_cast<int>(checkpoint.step);
    return checkpoint;
  }

  Example example_ = MlpExample();
  Program program_ = Compiled(example_);
  int step_ = 0;
};

void Flip(const std::string& path, size_t position) {
  std::string bytes = ReadBytes(path);
  bytes.at(position) ^= 2;
  WriteBytes(path, bytes);
}

TEST_F(Saving, ASaveThatFailsOrIsKilledAtAnyStageLeavesAWholeCheckpoint) {
  example_ = MlpExample(5, 0, Sgd{.lr = 0.1});  // Fewer tensors, so fewer writes.
  program_ = Compiled(example_);
  const absl::Status ok;
  // To 1 is the same step again.
  for (const auto& [step, killed] : {std::pair{2, false}, {2, true}, {1, false}, {1, true}}) {
    int failures = 0;
    bool reached = true;
    for (int failing = 1; reached; ++failing) {
      SCOPED_TRACE(absl::StrCat("step ", step, killed ? ", killed" : ", failing", " at call ", failing));
      std::atomic<int> call = 0;
      std::atomic<bool> armed = false;
      // A killed process cleans nothing up.
      const HookedFiles files([&](std::string_view action, const std::string& path) {
        const int number = armed ? ++call : 0;
        return number == failing || (killed && number > failing) ? Failed("cannot ", action, " ", path) : ok;
      });
      fs::remove_all("saved");
      absl::Status outcome;
      std::map<int64_t, Tensors> weights;
      OnRanks(2, [&](const Cluster& cluster) {
        Program program = Compiled(example_, cluster);
        const auto train = [&](int from, int to) {
          Steps(program, example_, from, to);
          if (Tensors now = Must(program.Weights()); cluster.rank() == 0) weights[to] = std::move(now);
          Must(cluster.Agree(ok));
        };
        train(0, 1);
        Must(program.Save("saved"));
        Must(program.Wait());
        armed = true;
        train(1, step);
        absl::Status status = program.Save("saved", {.keep = 1});
        status.Update(program.Wait());
        if (cluster.rank() == 0) outcome = status;
      });
      reached = call >= failing;
      armed = false;
      failures += outcome.ok() ? 0 : 1;
      EXPECT_TRUE(outcome.ok() || Mentions(outcome.message(), {"cannot save saved/step-"}));

      const Checkpoint found = Restore();
      EXPECT_EQ(found.step, outcome.ok() ? step : 1);
      EXPECT_EQ(found.skipped, Names());
      EXPECT_TRUE(Near(Must(program_.Weights()), weights.at(found.step), 0));
      SaveAt(3, 1);
      EXPECT_EQ(ListFolder("saved"), Names{"step-3"});
    }
    EXPECT_GE(failures, 15);
  }
}

TEST_F(Saving, EverythingIsSyncedBeforeItIsPublishedOrAnythingIsRemoved) {
  SaveAt(1, 1);
  Names calls;
  const HookedFiles files([&](std::string_view action, const std::string& path) {
    const size_t manifest = path.find("manifest");
    if (action == "sync" || action == "rename to")
      calls.push_back(absl::StrCat(action, " ", manifest == std::string::npos ? path : "manifest"));
    return absl::OkStatus();
  });
  SaveAt(2, 1);
  EXPECT_EQ(calls, (Names{"sync saved/step-2.tmp/rank-0.safetensors", "sync manifest", "rename to manifest",
                          "rename to saved/step-2", "rename to saved/step-1.tmp"}));
}

TEST_F(Saving, AFullDiskKeepsTheOnlyCheckpointAndStopsAllRanks) {
  SaveAt(1, 1);
  const HookedFiles files([](std::string_view action, const std::string& path) {
    if (action != "write" || !path.ends_with("rank-1.safetensors")) return absl::OkStatus();
    return Failed("cannot write ", path, ": No space left on device");
  });
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Compiled(example_, cluster);
    Restored(program);
    Steps(program, example_, 1, 2);
    Must(cluster.Agree(absl::OkStatus()));
    Must(program.Save("saved", {.keep = 1}));
    EXPECT_TRUE(Mentions(program.Wait().message(), {"saved/step-2.tmp/rank-1.safetensors", "No space left"}));
    EXPECT_FALSE(program.Save("saved").ok());
  });
  EXPECT_EQ(ListFolder("saved"), Names{"step-1"});
  EXPECT_EQ(Restore().step, 1);
}

TEST_F(Saving, TrainingGoesOnWhileASaveIsWritten) {
  std::promise<void> trained;
  const HookedFiles files([gate = trained.get_future().share()](std::string_view, const std::string&) {
    gate.wait();
    return absl::OkStatus();
  });
  const Tensors first = Must(program_.Weights());
  Must(program_.Save("saved"));
  Steps(program_, example_, 0, 3);
  EXPECT_FALSE(Near(Must(program_.Weights()), first, 1e-3));
  trained.set_value();
  SaveAt(0, 2);  // Waits for the first.
  EXPECT_EQ(ListFolder("saved"), (Names{"step-0", "step-3"}));
  fs::remove_all("saved/step-3");
  Restore();
  EXPECT_TRUE(Near(Must(program_.Weights()), first, 0));
}

TEST_F(Saving, ASaveThatOnlyOneRankMakesTimesOut) {
  example_.job.Timeout(0.5);
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Compiled(example_, cluster);
    if (cluster.rank() == 0) Must(program.Save("saved"));
    EXPECT_TRUE(Mentions(cluster.Agree(program.Wait()).message(),
                         {"saved/step-0", "rank 0 has been waiting for all ranks to call Save for 0.5 s"}));
  });
}

TEST_F(Saving, ASaveThatIsStuckInTheFileSystemIsLeftBehind) {
  // The thread never ends, so nothing that it uses may be destroyed.
  [[maybe_unused]] static const auto* const files =
      new HookedFiles([](std::string_view action, const std::string&) {
        while (action == "sync") pause();
        return absl::OkStatus();
      });
  example_.job.Timeout(0.5);
  Program program = Compiled(example_);
  Must(program.Save("saved"));
  checkpoint::Saver::WriteThrough(FileSystem::Local());
  EXPECT_TRUE(
      Mentions(program.Wait().message(), {"saved/step-0", "rank 0 has been syncing its file for 0.5 s"}));
}

// A suite of such a name runs first, while there are no threads to hinder a fork.
using SavingDeathTest = ScratchTest;

TEST_F(SavingDeathTest, TheTimeInWhichAJobIsSuspendedIsNoStall) {
  using std::chrono::milliseconds;
  ChildProcess job([] {
    const HookedFiles files([](std::string_view action, const std::string& path) {
      if (action != "sync" || !path.ends_with(".safetensors")) return absl::OkStatus();
      // The wait must see no progress on either side of the gap.
      std::this_thread::sleep_for(milliseconds(60));
      raise(SIGSTOP);
      std::this_thread::sleep_for(milliseconds(60));
      return absl::OkStatus();
    });
    Example example = MlpExample();
    example.job.Timeout(1);
    Program program = Compiled(example);
    Must(program.Save("saved"));
    EXPECT_EQ(program.Wait(), absl::OkStatus());
    return 0;
  });
  siginfo_t change{};
  ASSERT_EQ(waitid(P_PID, job.pid(), &change, WSTOPPED | WEXITED | WNOWAIT), 0);
  EXPECT_EQ(change.si_code, CLD_STOPPED);
  std::this_thread::sleep_for(milliseconds(1100));
  kill(job.pid(), SIGCONT);
  EXPECT_EQ(job.Wait(), 0) << job.output();
  EXPECT_EQ(ListFolder("saved"), Names{"step-0"});
}

TEST_F(Saving, AFailedJobDoesNotWaitForTheOtherRanksSave) {
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Compiled(example_, cluster);
    Must(cluster.Agree(absl::OkStatus()));
    if (cluster.rank() == 1) return cluster.Fail(Failed("rank 1 broke"));
    absl::Status status = program.Save("saved");
    status.Update(program.Wait());
    EXPECT_TRUE(Mentions(status.message(), {"rank 1 broke"}));
  });
  EXPECT_FALSE(fs::exists("saved/step-0"));
}

TEST_F(Saving, AnyFlippedByteSkipsToTheCheckpointBefore) {
  SaveAt(1, 2);
  const Tensors expected = Must(program_.Weights());
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Compiled(example_, cluster);
    Steps(program, example_, 0, 2);
    Must(program.Save("saved"));
  });
  for (const std::string& name : ListFolder("saved/step-2")) {
    const std::string path = "saved/step-2/" + name;
    // The first is the manifest's version.
    for (size_t position = 18; position < fs::file_size(path); position += 41) {
      Flip(path, position);
      const Checkpoint found = Restore();
      EXPECT_EQ(found.path, "saved/step-1");
      ASSERT_EQ(found.skipped.size(), 1);
      EXPECT_TRUE(Mentions(found.skipped[0], {path, "checksum"}));
      Flip(path, position);
    }
  }
  // Only one rank checks this file.
  Flip("saved/step-2/rank-1.safetensors", fs::file_size("saved/step-2/rank-1.safetensors") - 1);
  OnRanks(3, [&](const Cluster& cluster) {
    Program program = Compiled(example_, cluster);
    EXPECT_EQ(Restored(program).skipped.size(), 1);
    EXPECT_TRUE(Near(Must(program.Weights()), expected, 0));
  });
}

TEST_F(Saving, OnlyDamagedCheckpointsAreAnErrorThatChangesNothing) {
  for (const int step : {0, 1, 2, 3}) SaveAt(step, 4);
  fs::resize_file("saved/step-0/manifest.txt", checkpoint::kMaxManifestBytes + 1);  // Sparse.
  fs::resize_file("saved/step-1/rank-0.safetensors", 10);
  fs::remove("saved/step-2/rank-0.safetensors");
  fs::rename("saved/step-3", "saved/step-4");
  Program program = Compiled(example_);
  const Tensors before = Must(program.Weights());
  EXPECT_TRUE(Refused(program.Restore("saved").status(),
                      {"no whole checkpoint", "has 10 bytes", "step-2/rank-0.safetensors: No such file",
                       "is of step 3, not 4", "at most 1073741824"}));
  EXPECT_TRUE(Near(Must(program.Weights()), before, 0));
}

TEST_F(Saving, StepsAreOrderedByNumber) {
  for (const int step : {90, 900, 1000}) SaveAt(step, 2);
  EXPECT_EQ(ListFolder("saved"), (Names{"step-1000", "step-900"}));
  EXPECT_EQ(Restore().step, 1000);
}

TEST_F(Saving, TheWorkOfASaveDoesNotGrowWithTheCheckpointsThatAreKept) {
  const HookedFiles files(
      [](std::string_view, const std::string&) { return absl::OkStatus(); });  // No syncs.
  for (int step = 1; step <= 100; ++step) SaveAt(step, 110);
  // Closes are watched too, since the kernel merges equal events that follow each other.
  const int watcher = inotify_init1(IN_NONBLOCK);
  ASSERT_GE(inotify_add_watch(watcher, "saved/step-100/manifest.txt", IN_OPEN | IN_CLOSE), 0);
  for (int step = 101; step <= 140; ++step) SaveAt(step, 110);
  std::vector<inotify_event> events(200);
  const int64_t reads =
      read(watcher, events.data(), events.size() * sizeof(inotify_event)) / 2 / int{sizeof(inotify_event)};
  close(watcher);
  EXPECT_GE(reads, 1);
  EXPECT_LE(reads, 4) << "in 40 saves";
  EXPECT_EQ(ListFolder("saved").size(), 110);
  EXPECT_FALSE(fs::exists("saved/step-30"));
}

TEST_F(Saving, AFolderThatIsLostDuringASaveKeepsItsCheckpoints) {
  SaveAt(1, 1);
  Steps(program_, example_, 1, 2);
  Must(program_.Save("saved", {.keep = 1, .check_folder = [] {
                                 return fs::exists("saved/step-2.tmp") ? Failed("not ours")
                                                                       : absl::OkStatus();
                               }}));
  EXPECT_TRUE(Mentions(program_.Wait().message(), {"saved/step-2", "not ours"}));
  EXPECT_EQ(ListFolder("saved"), Names{"step-1"});
}

TEST_F(Saving, DamagedAndNewerCheckpointsDoNotCountAsKept) {
  for (const int step : {1, 2, 3, 9}) SaveAt(step, 4);
  for (const char* path : {"saved/step-2/rank-0.safetensors", "saved/step-9/manifest.txt"}) Flip(path, 30);
  fs::remove("saved/step-3/manifest.txt");
  for (const char* path : {"saved/step-8.tmp/x", "saved/step-01/mine", "saved/best/mine"})
    WriteBytes(path, "");
  EXPECT_EQ(Restore().step, 1);
  SaveAt(4, 2);
  EXPECT_EQ(ListFolder("saved"),
            (Names{"best", "step-01", "step-1", "step-2", "step-3", "step-4", "step-9"}));
  SaveAt(5, 1);
  EXPECT_EQ(ListFolder("saved"), (Names{"best", "step-01", "step-5", "step-9"}));
}

TEST_F(Saving, WeightsThatAreNotFiniteAreNotPublished) {
  SaveAt(1, 1);
  for (const float value :
       {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity()}) {
    Program program = Compiled(example_);
    Steps(program, example_, 0, 2);
    Tensors weights = Must(program.Weights());
    weights["fc2.weight"].values<float>().back() = value;
    Must(program.SetWeights(weights));
    Must(program.Save("saved", {.keep = 1}));
    EXPECT_TRUE(Mentions(program.Wait().message(), {"saved/step-2", "fc2.weight", "not finite"}));
    EXPECT_EQ(ListFolder("saved"), Names{"step-1"});
  }
}

TEST_F(Saving, ASaveThatIsNotFiniteOnOneRankMayBeDroppedByAll) {
  SaveAt(1, 1);
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Compiled(example_, cluster, {.shard = Shard::kParameters});
    Tensors weights = Must(program.Weights());
    weights["fc2.weight"].values<float>().back() = std::numeric_limits<float>::quiet_NaN();
    Must(program.SetWeights(weights));
    const auto saved = [](const std::string& path) { ADD_FAILURE() << "saved " << path; };
    Must(program.Save("saved", {.keep = 1, .saved = saved, .drop_if_not_finite = true}));
    EXPECT_EQ(Restored(program).step, 1);
  });
  EXPECT_EQ(ListFolder("saved"), Names{"step-1"});
}

TEST_F(Saving, AMaskMayKeepItsInfinities) {
  const Tensor mask = Tensor::Of<float>({3}, {0, 0, -std::numeric_limits<float>::infinity()});
  JobBuilder job = CpuJob([&](const Scope& scope, const Inputs& in) -> Outputs {
    const Value masked =
        nn::Linear(scope, in["x"], 3) + scope.Statistic("mask", {3}, Initializer::Values(mask));
    return {{"loss", Sum(Exp(masked))}};
  });
  Program program = Must(job.Input("x", {2, 3}).Minimize("loss", Sgd{}).Compile());
  Must(program.Save("saved"));
  EXPECT_EQ(Restored(program).step, 0);
}

TEST_F(Saving, BadArgumentsAreRefused) {
  EXPECT_TRUE(Refused(program_.Save("saved", {.keep = 0}), {"0", "at least 1"}));
  EXPECT_TRUE(Refused(program_.Save(""), {"empty name"}));
  EXPECT_TRUE(Refused(program_.Restore(WriteBytes("file", "")).status(), {"file", "Not a directory"}));
  Must(program_.Save("file"));
  EXPECT_TRUE(Refused(program_.Wait(), {"file", "Not a directory"}));
}

}  // namespace
}  // namespace sluice::test

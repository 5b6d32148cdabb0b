#include "tools/launch/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/peers.h"
#include "gtest/gtest.h"
#include "test/comm/child_process.h"

namespace sluice {
namespace {

constexpr int kRefused = 77;

class Launcher : public ChildProcess {
 public:
  Launcher(const LaunchOptions& options, const std::vector<std::string>& command)
      : ChildProcess([&] {
          const absl::StatusOr<int> status = Launch(options, command);
          if (status.ok()) return *status;
          std::puts(status.status().ToString().c_str());
          return kRefused;
        }) {}
};

std::vector<std::string> Shell(const std::string& script) { return {"sh", "-c", script}; }

// This test's own binary, which main turns into a rank.
std::vector<std::string> Rank() { return {"/proc/self/exe"}; }

int RunAsRank() {
  const std::unique_ptr<Peers> peers = JoinPeers(ReadRankEnvironment().value()).value();
  const std::vector<std::string> all = peers->AllGather(absl::StrCat(peers->rank())).value();
  if (peers->rank() == 0) std::puts(absl::StrJoin(all, ",").c_str());
  return 0;
}

#define EXPECT_PRINTED(launcher, text) EXPECT_PRED_FORMAT2(testing::IsSubstring, text, (launcher).output())

TEST(Launch, RanksAreItsChildrenAndGetTorchrunsVariables) {
  Launcher launcher({.nproc_per_node = 2, .master_addr = "127.0.0.2"},
                    Shell("echo $PPID $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR"));
  const pid_t pid = launcher.pid();
  EXPECT_EQ(launcher.Wait(), 0);
  EXPECT_PRINTED(launcher, absl::StrCat(pid, " 0 0 2 2 127.0.0.2\n"));
  EXPECT_PRINTED(launcher, absl::StrCat(pid, " 1 1 2 2 127.0.0.2\n"));
}

TEST(Launch, ShortensOpenMpSpinningUnlessTheUserChose) {
  const auto spin_count = [](const char* variable, const char* value) {
    setenv(variable, value, 1);
    Launcher launcher({}, Shell("printf %s $GOMP_SPINCOUNT ''"));
    unsetenv(variable);
    EXPECT_EQ(launcher.Wait(), 0);
    return launcher.output();
  };
  EXPECT_NE(spin_count("UNRELATED", "1"), "");
  EXPECT_EQ(spin_count("GOMP_SPINCOUNT", "7"), "7");
  EXPECT_EQ(spin_count("OMP_WAIT_POLICY", "active"), "");
}

TEST(Launch, TwoJobsOnOneHostBothMeet) {
  Launcher first({.nproc_per_node = 3}, Rank());
  Launcher second({.nproc_per_node = 2}, Rank());
  EXPECT_EQ(first.Wait(), 0);
  EXPECT_EQ(second.Wait(), 0);
  EXPECT_EQ(first.output(), "0,1,2\n");
  EXPECT_EQ(second.output(), "0,1\n");
}

TEST(Launch, RefusesBadArguments) {
  const auto expect_refusal = [](const LaunchOptions& options, const std::string& program, const char* text) {
    Launcher launcher(options, {program});
    EXPECT_EQ(launcher.Wait(), kRefused);
    EXPECT_PRINTED(launcher, absl::StrCat("INVALID_ARGUMENT: ", text));
  };
  expect_refusal({.nproc_per_node = 2}, "./absent", "cannot run \"./absent\": No such file");
  expect_refusal({.nproc_per_node = 2}, "/", "cannot run \"/\": Permission denied");
  expect_refusal({.nproc_per_node = 0}, "true", "--nproc-per-node is 0");
  expect_refusal({.master_port = 65536}, "true", "--master-port is 65536");
  expect_refusal({.master_addr = ""}, "true", "--master-addr \"\": ");
}

TEST(Launch, APortIsBusyUntilItsLauncherIsKilledAndNoRankSurvivesThat) {
  Launcher holder({.nproc_per_node = 2}, Shell("[ $RANK = 0 ] && echo $MASTER_PORT; exec sleep 600"));
  ASSERT_TRUE(holder.AwaitOutput("\n"));
  const LaunchOptions same_port = {.nproc_per_node = 2, .master_port = std::stoi(holder.output())};
  Launcher refused(same_port, Rank());
  EXPECT_EQ(refused.Wait(), kRefused);
  EXPECT_PRINTED(refused, "Address already in use");

  kill(holder.pid(), SIGKILL);
  EXPECT_EQ(holder.Wait(), -SIGKILL);
  // A dying process closes its descriptors in no set order, so the port may outlast the pipe by a moment.
  usleep(50'000);
  for (int run = 0; run < 2; ++run) EXPECT_EQ(Launcher(same_port, Rank()).Wait(), 0);
}

TEST(Launch, AddsNothingToTheRanksOwnRefusal) {
  Launcher launcher({.nproc_per_node = 2}, Shell("[ $RANK = 1 ] && exit 1; sleep 0.2; echo bad key; exit 2"));
  EXPECT_EQ(launcher.Wait(), 2);
  EXPECT_EQ(launcher.output(), "bad key\n");
}

TEST(Launch, NamesARankThatASignalKilled) {
  Launcher launcher({.nproc_per_node = 2}, Shell("[ $RANK = 0 ] && exit 1; sleep 0.1; echo $$; kill -9 $$"));
  EXPECT_EQ(launcher.Wait(), 128 + SIGKILL);
  EXPECT_PRINTED(launcher, absl::StrCat("rank 1 (pid ", std::stoi(launcher.output()), " on "));
  EXPECT_PRINTED(launcher, "was killed by SIGKILL\n");
}

TEST(Launch, StopsRanksThatDoNotNoticeAFailureEvenIfTheyIgnoreTerm) {
  Launcher launcher({.nproc_per_node = 3},
                    Shell("case $RANK in 0) exit 5;; 1) trap '' TERM;; esac; exec sleep 600"));
  EXPECT_EQ(launcher.Wait(), 5);
  EXPECT_PRINTED(launcher, "rank 0 (pid ");
  EXPECT_PRINTED(launcher, "exited with status 5");
  EXPECT_EQ(std::ranges::count(launcher.output(), '\n'), 1);
}

TEST(Launch, PassesSignalsOn) {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) {
    Launcher launcher({.nproc_per_node = 2},
                      Shell(absl::StrCat("trap 'echo got $RANK; exit 0' ", signal,
                                         "; echo ready $RANK; while :; do sleep 0.02; done")));
    ASSERT_TRUE(launcher.AwaitOutput("ready 0") && launcher.AwaitOutput("ready 1"));
    kill(launcher.pid(), signal);
    EXPECT_EQ(launcher.Wait(), signal == SIGUSR1 ? 0 : 128 + signal);
    EXPECT_PRINTED(launcher, "got 0");
    EXPECT_PRINTED(launcher, "got 1");
  }
}

TEST(IsLaunchedRank, AgreesWithTheRanksOwnReadingOfTheEnvironment) {
  for (const char* variable :
       {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}) {
    for (const char* value : {"", "1", "2"}) {
      setenv(variable, value, 1);
      // A size without a rank is an error exactly if it makes this process a rank.
      EXPECT_EQ(IsLaunchedRank(), !ReadRankEnvironment().ok()) << variable << "=" << value;
    }
    unsetenv(variable);
  }
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  if (sluice::IsLaunchedRank()) return sluice::RunAsRank();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}

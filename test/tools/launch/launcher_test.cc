#include "tools/launch/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/control/peers.h"
#include "gtest/gtest.h"
#include "test/comm/child_process.h"
#include "test/tools/launch/variables.h"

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

TEST(Launch, NumbersTheRanksOfALaterNode) {
  const ScopedVariables token(Variables{{"SLUICE_JOB_TOKEN", "ours"}});
  Launcher launcher({.nproc_per_node = 2, .nnodes = 3, .node_rank = 2, .master_addr = "127.0.0.2"},
                    Shell("echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_PORT "
                          "$SLUICE_JOB_TOKEN"));
  EXPECT_EQ(launcher.Wait(), 0);
  EXPECT_PRINTED(launcher, "4 0 6 2 2 29500 ours\n");
  EXPECT_PRINTED(launcher, "5 1 6 2 2 29500 ours\n");
}

TEST(Launch, ShortensOpenMpSpinningUnlessTheUserChose) {
  const auto spin_count = [](const char* variable, const char* value) {
    const ScopedVariables set(Variables{{variable, value}});
    Launcher launcher({}, Shell("printf %s $GOMP_SPINCOUNT ''"));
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
  expect_refusal({.node_rank = 1}, "true", "--node-rank is 1, but must be less than --nnodes, which is 1");
  expect_refusal({.nnodes = 2}, "true", "--nnodes 2 needs --master-addr");
  expect_refusal({.nnodes = 2, .master_addr = "localhost"}, "true", "--nnodes 2 needs a job token");
  expect_refusal({.nnodes = 2, .master_addr = "localhost", .master_port = 0}, "true",
                 "--nnodes 2 needs a --master-port");
  expect_refusal({.nproc_per_node = 2, .nnodes = 65536}, "true", "--nnodes 65536 with --nproc-per-node 2");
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
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1}) {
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

// A rank that runs `handler` on the signals that ask for a save.
std::vector<std::string> Trapping(const std::string& handler) {
  return Shell(
      absl::StrCat("trap '", handler, "' HUP INT TERM USR1; echo ready $RANK; while :; do sleep 0.02; done"));
}

TEST(Launch, ASaveGetsItsTimeAndThenADeadline) {
  // Rank 0 takes longer than ranks are given after a failure, and rank 1 ends at once.
  constexpr std::array kSignals = {SIGTERM, SIGINT, SIGHUP};
  std::deque<Launcher> patient;
  for (const int signal : kSignals) {
    Launcher& launcher = patient.emplace_back(
        LaunchOptions{.nproc_per_node = 2, .max_restarts = 1},
        Trapping(absl::StrCat("[ $RANK = 0 ] && sleep 3.3 && echo saved; exit ", 128 + signal)));
    ASSERT_TRUE(launcher.AwaitOutput("ready 0") && launcher.AwaitOutput("ready 1"));
    kill(launcher.pid(), signal);
  }
  Launcher hurried({.shutdown_timeout = 1, .usr1_stops = true}, Trapping(""));
  Launcher failing({}, Trapping("exit 1"));
  ASSERT_TRUE(hurried.AwaitOutput("ready") && failing.AwaitOutput("ready"));
  kill(hurried.pid(), SIGUSR1);
  kill(failing.pid(), SIGTERM);
  for (size_t i = 0; i < kSignals.size(); ++i) {
    EXPECT_EQ(patient[i].Wait(), 128 + kSignals[i]);
    EXPECT_TRUE(patient[i].output().ends_with("saved\n")) << patient[i].output();
  }
  EXPECT_EQ(hurried.Wait(), 128 + SIGUSR1);
  EXPECT_PRINTED(hurried, "did not end within 1 s (--shutdown-timeout)");
  EXPECT_EQ(failing.Wait(), 1);
}

TEST(Launch, ASecondSignalEndsTheRanksUnlessItIsTheFirstsEcho) {
  Launcher launcher({}, Trapping("n=$((n + 1)); echo got $n"));
  ASSERT_TRUE(launcher.AwaitOutput("ready"));
  for (const char* answer : {"got 1", "got 2"}) {
    kill(launcher.pid(), SIGTERM);
    ASSERT_TRUE(launcher.AwaitOutput(answer));
  }
  usleep(600'000);
  // Closing the terminal is no impatience either.
  kill(launcher.pid(), SIGHUP);
  ASSERT_TRUE(launcher.AwaitOutput("got 3"));
  kill(launcher.pid(), SIGINT);
  EXPECT_EQ(launcher.Wait(), 128 + SIGTERM);
}

TEST(Launch, OutlivesThePipeForItsMessages) {
  ChildProcess launcher([] {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe(ends.data()), 0);
    dup2(ends[1], STDERR_FILENO);
    close(ends[0]);
    return Launch({.max_restarts = 1}, Shell("[ $SLUICE_RESTART = 1 ] || kill -9 $$; kill -PIPE $$")).value();
  });
  // The second attempt ran, and a rank's own SIGPIPE is as it was.
  EXPECT_EQ(launcher.Wait(), 128 + SIGPIPE);
}

TEST(Launch, ATrainerThatAScriptLeavesBehindGetsTheSignalAndIsWaitedFor) {
  for (const int status : {128 + SIGTERM, 1}) {
    std::vector<std::string> script = Shell("\"$0\" \"$@\"; echo not reached");
    for (const std::string& word : Trapping(absl::StrCat("echo saved; exit ", status)))
      script.push_back(word);
    Launcher launcher({}, script);
    ASSERT_TRUE(launcher.AwaitOutput("ready"));
    kill(launcher.pid(), SIGTERM);
    EXPECT_EQ(launcher.Wait(), status);
    EXPECT_EQ(launcher.output(), "ready 0\nsaved\n");
  }
}

TEST(Launch, ASuspendedRankIsWokenToSaveOrKilledAfterAFailure) {
  Launcher interrupted({}, Shell("trap 'echo saved; exit 143' TERM; kill -STOP $$; exec sleep 600"));
  ASSERT_TRUE(interrupted.AwaitOutput("was suspended by SIGSTOP"));
  kill(interrupted.pid(), SIGTERM);
  EXPECT_EQ(interrupted.Wait(), 128 + SIGTERM);
  EXPECT_PRINTED(interrupted, "saved");

  Launcher failed({.nproc_per_node = 2}, Shell("[ $RANK = 0 ] && exit 1; kill -STOP $$"));
  EXPECT_EQ(failed.Wait(), 1);
  EXPECT_PRINTED(failed, "rank 1 (pid ");
}

TEST(Launch, RestartsAllRanksUntilTheySucceedOrTheRestartsAreUsedUp) {
  const std::vector<std::string> third_time =
      Shell("echo $RANK/$SLUICE_RESTART; [ $RANK = 0 -o $SLUICE_RESTART = 2 ] || kill -9 $$");
  Launcher enough({.nproc_per_node = 2, .max_restarts = 5}, third_time);
  EXPECT_EQ(enough.Wait(), 0);
  for (const char* line : {"0/0\n", "0/1\n", "0/2\n", "1/2\n", "restart 2 of 5\n"})
    EXPECT_PRINTED(enough, line);
  EXPECT_EQ(enough.output().find("/3"), std::string::npos);

  Launcher too_few({.nproc_per_node = 2, .max_restarts = 1}, third_time);
  EXPECT_EQ(too_few.Wait(), 128 + SIGKILL);
  EXPECT_PRINTED(too_few, "--max-restarts 1 is used up");
}

TEST(Launch, RestartsNeitherARefusalNorASaveNorWhatWouldRepeat) {
  for (const auto& [of_rank, of_launcher] : {std::pair(2, 2), {143, 143}, {138, 138}, {65, 1}}) {
    Launcher launcher({.max_restarts = 1}, Shell(absl::StrCat("echo once; exit ", of_rank)));
    EXPECT_EQ(launcher.Wait(), of_launcher);
    EXPECT_EQ(launcher.output(), "once\n");
  }
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  if (sluice::IsLaunchedRank()) return sluice::RunAsRank();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}

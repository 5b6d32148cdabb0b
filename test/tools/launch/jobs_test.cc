// The `sluice` command under signals, restarts and several launchers.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "comm/control/peers.h"
#include "test/cli/cli_fixture.h"
#include "test/comm/child_process.h"
#include "test/tools/launch/variables.h"

namespace sluice {
namespace {

using JobsTest = CliTest;

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

const Words kRun = {"run", "job.yaml"};
const Words kEndless = kRun + Words{"--set=steps=1e9", "--set=checkpoint.every=50"};

std::string FreePort() {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  EXPECT_EQ(bind(fd, reinterpret_cast<sockaddr*>(&address), length), 0);
  EXPECT_EQ(getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length), 0);
  close(fd);
  return absl::StrCat(ntohs(address.sin_port));
}

// The flags of one of two "nodes", which are both this host.
Words Node(int rank, const std::string& port) {
  return {"--nnodes=2", absl::StrCat("--node-rank=", rank), "--master-addr=127.0.0.1",
          "--master-port=" + port, "--job-token=ours"};
}

std::vector<pid_t> ChildrenOf(pid_t launcher) {
  std::istringstream text(ReadBytes(absl::StrCat("/proc/", launcher, "/task/", launcher, "/children")));
  std::vector<pid_t> children;
  for (pid_t child = 0; text >> child;) children.push_back(child);
  return children;
}

bool HasSharedMemory(pid_t creator) {
  for (const std::string_view line : absl::StrSplit(ReadBytes("/proc/sysvipc/shm"), '\n')) {
    const std::vector<std::string_view> columns = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (columns.size() > 4 && columns[4] == absl::StrCat(creator)) return true;
  }
  return false;
}

// The steps of the run's finished checkpoints.
std::vector<int> Checkpoints() {
  std::vector<int> steps;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator("runs/job/checkpoints", missing)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("step-") && name.find_first_not_of("0123456789", 5) == std::string::npos) {
      steps.push_back(std::stoi(name.substr(5)));
    }
  }
  return steps;
}

// Returns its step.
int AwaitCheckpointAfter(int step) {
  for (;; usleep(2000)) {
    for (const int saved : Checkpoints()) {
      if (saved > step) return saved;
    }
  }
}

void ExpectToResumeAndGoOn(ChildProcess& run, int saved_step) {
  ASSERT_TRUE(run.AwaitOutput("resuming from")) << run.output();
  const std::string& output = run.output();
  const int resumed = std::stoi(output.substr(output.find("step-", output.find("resuming from")) + 5));
  EXPECT_GE(resumed, saved_step);
  AwaitCheckpointAfter(resumed);
}

void ExpectEachStepOnce() {
  const std::vector<double> steps = Metric("runs/job", "step");
  std::vector<double> expected(steps.size());
  std::iota(expected.begin(), expected.end(), 1);
  EXPECT_GE(steps.size(), 50);
  EXPECT_TRUE(steps == expected);
}

TEST_F(JobsTest, ASignalToTheLauncherOrToOneRankSavesAndIsNoReasonToRestart) {
  for (const auto& [signal, to_rank] : {std::pair(SIGTERM, false), {SIGUSR1, false}, {SIGTERM, true}}) {
    std::filesystem::remove_all("runs");
    ChildProcess run(Command(kRun + Words{"--set=steps=1e9", "--nproc-per-node=2", "--max-restarts=1"}));
    ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
    kill(to_rank ? ChildrenOf(run.pid()).at(1) : run.pid(), signal);
    EXPECT_EQ(run.Wait(), 128 + signal) << run.output();
    EXPECT_EQ(run.output().find("sluice: "), std::string::npos) << run.output();
    EXPECT_EQ(Checkpoints(), std::vector<int>{static_cast<int>(Metric("runs/job", "step").size())});
  }
}

TEST_F(JobsTest, CtrlCAndAClosedTerminalSave) {
  for (const int signal : {SIGINT, SIGHUP}) {
    std::filesystem::remove_all("runs");
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    ASSERT_TRUE(terminal >= 0 && unlockpt(terminal) == 0);
    ChildProcess run([&] {
      setsid();
      const int own = open(ptsname(terminal), O_RDWR);
      for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(own, fd);
      return Command(kRun + Words{"--set=steps=1e9", "--nproc-per-node=2"})();
    });
    while (!std::filesystem::exists("runs/job/metrics.jsonl") ||
           std::filesystem::is_empty("runs/job/metrics.jsonl"))
      usleep(2000);
    EXPECT_TRUE(signal == SIGINT ? write(terminal, "\3", 1) == 1 : close(terminal) == 0);
    EXPECT_EQ(run.Wait(), 128 + signal);
    EXPECT_EQ(Checkpoints(), std::vector<int>{static_cast<int>(Metric("runs/job", "step").size())});
    if (signal == SIGINT) close(terminal);
  }
}

TEST_F(JobsTest, EndingTheLauncherLeavesNoProcessNoSharedMemoryAndAFreePort) {
  const Words flags = {"--nproc-per-node=2", "--overwrite", "--max-restarts=1",
                       "--master-port=" + FreePort()};
  for (const int signal : {SIGINT, SIGKILL}) {
    ChildProcess run(Command(kEndless + flags));
    ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
    const std::vector<pid_t> ranks = ChildrenOf(run.pid());
    ASSERT_EQ(ranks.size(), 2);
    EXPECT_TRUE(HasSharedMemory(ranks[0]));
    kill(ranks[1], SIGSTOP);
    kill(run.pid(), signal);
    // This waits for the ranks too, since they hold the pipe.
    EXPECT_EQ(run.Wait(), signal == SIGINT ? 128 + SIGINT : -SIGKILL);
    for (const pid_t rank : ranks) EXPECT_FALSE(HasSharedMemory(rank));
  }
  EXPECT_EQ(Sluice(kRun + flags).status, 0);
}

TEST_F(JobsTest, ASecondJobOnTheHostFinishesUnlessItAsksForTheSamePort) {
  const Words on_port = {"--nproc-per-node=2", "--master-port=" + FreePort()};
  ChildProcess first(Command(kEndless + on_port));
  ASSERT_TRUE(first.AwaitOutput("step 1/")) << first.output();
  Train("second", 2);
  const Outcome refused = Sluice(kRun + on_port + Words{"--out=third"});
  EXPECT_EQ(refused.status, 2);
  EXPECT_TRUE(Mentions(refused.output, {"--master-port", "in use"}));
  kill(first.pid(), SIGTERM);
  EXPECT_EQ(first.Wait(), 128 + SIGTERM);
}

TEST_F(JobsTest, AKilledRankIsNamedAndTheRestartResumes) {
  ChildProcess run(Command(kEndless + Words{"--nproc-per-node=2", "--max-restarts=1", "--overwrite"}));
  ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
  const int saved_step = AwaitCheckpointAfter(100);
  const pid_t victim = ChildrenOf(run.pid()).at(1);
  const auto killed_at = std::chrono::steady_clock::now();
  kill(victim, SIGKILL);
  ASSERT_TRUE(run.AwaitOutput("restart 1 of 1")) << run.output();
  EXPECT_LT(std::chrono::steady_clock::now() - killed_at, std::chrono::seconds(10));
  EXPECT_TRUE(Mentions(run.output(), {absl::StrCat("rank 1 (pid ", victim), "was killed by SIGKILL"}));

  ExpectToResumeAndGoOn(run, saved_step);
  kill(run.pid(), SIGTERM);
  EXPECT_EQ(run.Wait(), 128 + SIGTERM);
  ExpectEachStepOnce();
}

TEST_F(JobsTest, ADivergenceIsNotRepeated) {
  const Outcome outcome = Sluice(kEndless + Words{"--set=optimizer.sgd.lr=1e30", "--max-restarts=1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.output.find("restart"), std::string::npos) << outcome.output;
}

TEST_F(JobsTest, ARestartContinuesOnlyTheRunOfItsOwnLaunch) {
  const auto attempts = [](const std::string& id, const std::string& count) {
    return std::vector<Variables>{
        {{"SLUICE_LAUNCH_ID", id}, {"SLUICE_RESTART", count}},
        {{"TORCHELASTIC_ERROR_FILE", absl::StrCat("logs/none_", id, "/attempt_", count, "/0/error.json")},
         {"TORCHELASTIC_RESTART_COUNT", count}},
        {{"SLURM_JOB_ID", id}, {"SLURM_RESTART_COUNT", count}}};
  };
  for (int launcher = 0; launcher < 3; ++launcher) {
    const auto run = [&](const std::string& id, const std::string& count) {
      const ScopedVariables set(With(attempts(id, count)[launcher], {{"RANK", "0"}, {"WORLD_SIZE", "1"}}));
      return Sluice(kRun + Words{"--set=checkpoint.every=1", absl::StrCat("--out=", launcher)});
    };
    EXPECT_EQ(run("7", "0").status, 0);
    // Only Slurm's name lasts for more than one command. torchrun does not count every restart.
    EXPECT_TRUE(Mentions(run("7", "0").output, {launcher == 2 ? "exists already" : "resuming from"}));
    EXPECT_TRUE(Mentions(run("8", "1").output, {"exists already"}));
    EXPECT_EQ(run("7", "1").status, 0);
  }
}

TEST_F(JobsTest, ARunThatCannotGetTheFolderLeavesItsLaunchAlone) {
  // It looks absent and cannot be created, like the file of a run that has just won the race.
  WriteBytes("out/launch.txt", "sluice winner\n");
  std::filesystem::create_symlink("absent", "out/metrics.jsonl");
  EXPECT_EQ(Sluice(kRun + Words{"--out=out", "--max-restarts=1"}).status, 2);
  EXPECT_EQ(ReadBytes("out/launch.txt"), "sluice winner\n");
  // This is what a kill between the lock and launch.txt leaves.
  WriteBytes("killed/metrics.jsonl", "");
  Train("killed", 1);
}

TEST_F(JobsTest, TwoNodesTrainAsOneDoes) {
  Train("one", 2);
  const std::string port = FreePort();
  ChildProcess second(Command(kRun + Node(1, port)));
  const Outcome first = Sluice(kRun + Node(0, port));
  EXPECT_EQ(first.status, 0) << first.output;
  EXPECT_EQ(second.Wait(), 0) << second.output();
  EXPECT_EQ(ReadBytes("runs/job/model.safetensors"), ReadBytes("one/model.safetensors"));
}

TEST_F(JobsTest, OneSlurmTaskForEachNodeStartsThatNodesRanks) {
  Train("one", 4);
  const Variables step = {{"SLURM_STEP_NUM_TASKS", "2"},
                          {"SLURM_STEP_TASKS_PER_NODE", "1(x2)"},
                          {"SLURM_STEP_NODELIST", "127.0.0.1"},
                          {"SLURM_LOCALID", "0"},
                          {"SLURM_JOB_ID", "812"},
                          {"MASTER_PORT", FreePort()}};
  const auto task = [&](const std::string& node, const Words& words) {
    const ScopedVariables set(With(step, {{"SLURM_PROCID", node}, {"SLURM_NODEID", node}}));
    return ChildProcess(Command(words));
  };
  ChildProcess first = task("0", kRun + Words{"--set=launch.nproc_per_node=2"});
  ChildProcess second = task("1", kRun + Words{"--nproc-per-node=2"});
  EXPECT_EQ(first.Wait(), 0) << first.output();
  EXPECT_EQ(second.Wait(), 0) << second.output();
  EXPECT_EQ(ReadBytes("runs/job/model.safetensors"), ReadBytes("one/model.safetensors"));

  ChildProcess own = task("1", {"launch", "--nproc-per-node=3", "sh", "-c", "echo $RANK/$WORLD_SIZE"});
  EXPECT_EQ(own.Wait(), 0);
  EXPECT_TRUE(Mentions(own.output(), {"3/6", "4/6", "5/6"}));
  EXPECT_EQ(task("1", kRun + Words{"--nproc-per-node=2", "--nnodes=3"}).Wait(), 2);
}

TEST_F(JobsTest, TheTimeoutHoldsForARankThatFreezesAsSoonAsItHasJoined) {
  const Variables job = {{"WORLD_SIZE", "2"}, {"MASTER_PORT", FreePort()}};
  const ChildProcess frozen([&] {
    const ScopedVariables set(With(job, {{"RANK", "1"}}));
    const std::unique_ptr<Peers> peers = JoinPeers(ReadRankEnvironment().value()).value();
    return raise(SIGSTOP);
  });
  const ScopedVariables set(With(job, {{"RANK", "0"}}));
  const Outcome outcome = Sluice(kRun + Words{"--set=timeout=0.2"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(Mentions(outcome.output, {"has not heard from rank 1", "for 0.2 s"}));
}

TEST_F(JobsTest, EachNodeRestartsItsOwnRanks) {
  const std::string port = FreePort();
  ChildProcess first(Command(kEndless + Node(0, port) + Words{"--max-restarts=1"}));
  ChildProcess second(Command(kEndless + Node(1, port) + Words{"--max-restarts=1"}));
  ASSERT_TRUE(first.AwaitOutput("step 1/")) << first.output();
  const int saved_step = AwaitCheckpointAfter(0);
  kill(ChildrenOf(second.pid()).at(0), SIGKILL);
  ExpectToResumeAndGoOn(first, saved_step);
  kill(second.pid(), SIGUSR1);
  EXPECT_EQ(first.Wait(), 128 + SIGUSR1) << first.output();
  EXPECT_EQ(second.Wait(), 128 + SIGUSR1) << second.output();
  EXPECT_TRUE(Mentions(second.output(), {"rank 1 (pid ", "SIGKILL", "restart 1 of 1"}));
  ExpectEachStepOnce();
}

TEST_F(JobsTest, NodesThatDisagreeOnSizesAreBothRefused) {
  const std::string port = FreePort();
  ChildProcess first(Command(kRun + Node(0, port)));
  const Outcome second = Sluice(kRun + Node(1, port) + Words{"--nnodes=3"});
  EXPECT_EQ(second.status, 2);
  EXPECT_EQ(first.Wait(), 2);
  for (const std::string& output : {first.output(), second.output})
    EXPECT_TRUE(Mentions(output, {"--nnodes"}));
}

TEST_F(JobsTest, UnderAnotherLauncherOurFlagsAreRefusedOrTakeEffect) {
  const ScopedVariables rank({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "1"}});
  for (const char* flag :
       {"--nnodes", "--node-rank", "--nproc-per-node", "--max-restarts", "--shutdown-timeout"}) {
    const Outcome outcome = Sluice(kRun + Words{flag, "3"});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(Mentions(outcome.output, {flag, "another launcher"}));
  }
  EXPECT_EQ(Sluice({"launch", "--master-addr=localhost", "--master-port=2", "--job-token=t", "sh", "-c",
                    "echo $MASTER_ADDR $MASTER_PORT $SLUICE_JOB_TOKEN"})
                .output,
            "localhost 2 t\n");
}

}  // namespace
}  // namespace sluice

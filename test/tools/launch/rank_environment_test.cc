// The variables of other launchers. real_launchers, beside this file, runs under the launchers themselves.
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "comm/control/peers.h"
#include "gtest/gtest.h"
#include "test/job/files/scratch.h"
#include "test/tools/launch/variables.h"

namespace sluice {
namespace {

// Rank 9 of 11 is the second of three on its node.
const Variables kSrun = {{"SLURM_PROCID", "9"},
                         {"SLURM_STEP_NUM_TASKS", "11"},
                         {"SLURM_LOCALID", "1"},
                         {"SLURM_NODEID", "2"},
                         {"SLURM_STEP_TASKS_PER_NODE", "4(x2),3"},
                         {"SLURM_STEP_NODELIST", "gpu[03-04,9]"},
                         {"SLURM_JOB_ID", "812"},
                         {"SLURM_STEP_ID", "0"}};
const Variables kTorchrun = {
    {"RANK", "3"},       {"WORLD_SIZE", "4"},      {"LOCAL_RANK", "1"},      {"LOCAL_WORLD_SIZE", "2"},
    {"GROUP_RANK", "1"}, {"MASTER_ADDR", "gpu01"}, {"MASTER_PORT", "29500"}, {"TORCHELASTIC_RUN_ID", "none"}};
const Variables kOpenMpi = {{"OMPI_COMM_WORLD_RANK", "2"},
                            {"OMPI_COMM_WORLD_SIZE", "3"},
                            {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
                            {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                            {"PMIX_NAMESPACE", "prterun-gpu01-77@1"}};
const Variables kByHand = {{"RANK", "2"}, {"WORLD_SIZE", "3"}, {"MASTER_PORT", "2950"}};

absl::StatusOr<RankEnvironment> TryToRead(const Variables& variables) {
  const ScopedVariables set(variables);
  return ReadRankEnvironment();
}

RankEnvironment Read(const Variables& variables) {
  const absl::StatusOr<RankEnvironment> environment = TryToRead(variables);
  EXPECT_EQ(environment.status(), absl::OkStatus());
  return environment.value_or(RankEnvironment());
}

std::tuple<int, int, int, int, std::string> Place(const Variables& variables) {
  const RankEnvironment read = Read(variables);
  return {read.rank, read.size, read.local_rank, read.local_size, read.master_addr};
}

TEST(RankEnvironment, IsOneRankUnlessSeveralWereStarted) {
  const Variables sbatch = {{"SLURM_NTASKS", "4"},
                            {"SLURM_PROCID", "0"},
                            {"SLURM_JOB_ID", "812"},
                            {"SLURM_TASKS_PER_NODE", "2(x2)"}};
  for (const Variables& variables : {Variables{}, sbatch, Variables{{"RANK", "0"}, {"WORLD_SIZE", "1"}},
                                     With(kSrun, {{"OMPI_COMM_WORLD_SIZE", "1"}})}) {
    const RankEnvironment environment = Read(variables);
    ASSERT_EQ(environment.size, 1);
    EXPECT_EQ((*JoinPeers(environment))->AllGather("alone").value(), std::vector<std::string>{"alone"});
  }
}

TEST(RankEnvironment, ReadsEachLaunchersVariables) {
  EXPECT_EQ(Place(kSrun), std::tuple(9, 11, 1, 3, "gpu03"));
  EXPECT_EQ(Place(kTorchrun), std::tuple(3, 4, 1, 2, "gpu01"));
  EXPECT_EQ(Place(kOpenMpi), std::tuple(2, 3, 2, 3, "127.0.0.1"));
  EXPECT_EQ(Place(kByHand), std::tuple(2, 3, 2, 3, "127.0.0.1"));
  EXPECT_EQ(Place(With(kByHand, {{"MASTER_ADDR", "gpu01"}})), std::tuple(2, 3, 0, 1, "gpu01"));
  EXPECT_TRUE(Read(kTorchrun).master_port_is_taken);
  EXPECT_FALSE(Read(kByHand).master_port_is_taken);
}

TEST(RankEnvironment, TheInnermostLauncherCounts) {
  EXPECT_EQ(Place(With(kSrun, kTorchrun)), Place(kTorchrun));
  EXPECT_EQ(Place(With(kSrun, kOpenMpi)), Place(kOpenMpi));
  EXPECT_EQ(Place(With(kSrun, {{"PMI_RANK", "9"}, {"PMI_SIZE", "11"}})), Place(kSrun));  // srun --mpi=pmi2
}

TEST(RankEnvironment, ACommandInAShellOfSrunsIsNoRankButATaskWithATerminalIs) {
  const Variables terminal = With(kSrun, {{"SLURM_PTY_PORT", "40001"}, {"SLURM_PROCID", "0"}});
  EXPECT_EQ(Read(terminal).size, 1);
  EXPECT_EQ(Read(With(terminal, {{"PMI_RANK", "0"}, {"PMI_SIZE", "11"}})).size, 1);
  EXPECT_EQ(Read(With(terminal, {{"SLURM_TASK_PID", std::to_string(getpid() + 1)}})).size, 1);
  // The task itself, a command in a script that is the task, and another task.
  for (const pid_t task : {getpid(), getpgrp()})
    EXPECT_EQ(Read(With(terminal, {{"SLURM_TASK_PID", std::to_string(task)}})).size, 11);
  EXPECT_EQ(Read(With(terminal, {{"SLURM_PROCID", "1"}})).size, 11);
  EXPECT_EQ(Place(With(terminal, kTorchrun)), Place(kTorchrun));
}

TEST(RankEnvironment, TheMasterIsTheFirstOfSlurmsNodes) {
  const Variables first_of = {{"gpu[03-05,9]", "gpu03"},          {"gpu[9,03-05]", "gpu9"},
                              {"alpha,gpu[1-2]", "alpha"},        {"gpu[7-8],alpha", "gpu7"},
                              {"r[1-2]n[07,9]-ib,x", "r1n07-ib"}, {"ip-10-0-0-[5-6]", "ip-10-0-0-5"}};
  for (const auto& [list, first] : first_of) {
    EXPECT_EQ(Read(With(kSrun, {{"SLURM_STEP_NODELIST", list}})).master_addr, first);
  }
  for (const char* list : {"", ",a", "gpu[", "gpu[]", "gpu]3[", "gpu[a-c]", "gpu[1-2", "a b"}) {
    EXPECT_TRUE(
        Refuses(TryToRead(With(kSrun, {{"SLURM_STEP_NODELIST", list}})).status(), {"NODELIST", list}));
  }
}

TEST(RankEnvironment, CountsSlurmsTasksOnEachNode) {
  std::vector<int> counts;
  for (const char* node : {"0", "1", "2", "3", "4"}) {
    const Variables uneven = {{"SLURM_STEP_TASKS_PER_NODE", "3,2(x3),2"}, {"SLURM_NODEID", node}};
    counts.push_back(Read(With(kSrun, uneven)).local_size);
  }
  EXPECT_EQ(counts, (std::vector{3, 2, 2, 2, 2}));
  EXPECT_EQ(Read(With(kSrun, {{"SLURM_NODEID", "1"}})).local_size, 4);
  for (const char* tasks : {"4(x2)", "4(x2,3", "4(2),3", "4(x0),3", "4,4,0", "4,4,12", "four"}) {
    EXPECT_TRUE(Refuses(TryToRead(With(kSrun, {{"SLURM_STEP_TASKS_PER_NODE", tasks}})).status(), {tasks}));
  }
}

TEST(RankEnvironment, PortAndTokenFollowFromTheJobsIdUnlessGiven) {
  const RankEnvironment one = Read(kSrun);
  const RankEnvironment peer = Read(With(kSrun, {{"SLURM_PROCID", "1"}, {"SLURM_NODEID", "0"}}));
  EXPECT_EQ(std::tie(one.master_port, one.token), std::tie(peer.master_port, peer.token));

  std::set<int> ports;
  std::set<std::string> tokens;
  for (const Variables& job :
       {kSrun, With(kSrun, {{"SLURM_JOB_ID", "813"}}), With(kSrun, {{"SLURM_STEP_ID", "1"}}), kOpenMpi,
        With(kTorchrun, {{"TORCHELASTIC_RUN_ID", "mine"}}), kTorchrun}) {
    ports.insert(Read(job).master_port);
    tokens.insert(Read(job).token);
  }
  EXPECT_EQ(ports.size(), 5);  // torchrun names its own.
  EXPECT_EQ(tokens.size(), 6);
  EXPECT_EQ(Read(kTorchrun).token, "");
  EXPECT_TRUE(one.token_is_public && Read(kTorchrun).token_is_public);

  const RankEnvironment given =
      Read(With(kSrun, {{"MASTER_ADDR", "fast0"}, {"MASTER_PORT", "4000"}, {"SLUICE_JOB_TOKEN", "ours"}}));
  EXPECT_EQ(std::tie(given.master_addr, given.master_port, given.token), std::tuple("fast0", 4000, "ours"));
  EXPECT_FALSE(given.token_is_public);
}

TEST(RankEnvironment, MpichsTasksOnOneHostAgreeOnAPort) {
  std::array<int, 2> sockets{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0);
  const auto task = [&](int rank) {
    return Read({{"PMI_RANK", std::to_string(rank)},
                 {"PMI_SIZE", "2"},
                 {"MPI_LOCALNRANKS", "2"},
                 {"PMI_FD", std::to_string(sockets[rank])}});
  };
  EXPECT_EQ(task(1).rank, 1);
  EXPECT_GT(task(0).master_port, 1024);
  EXPECT_EQ(task(0).master_port, task(1).master_port);
  for (const int fd : sockets) close(fd);
}

TEST(RankEnvironment, NamesWhatIsMissingOrMalformed) {
  const std::vector<std::pair<Variables, std::string>> cases = {
      {{{"RANK", "1"}}, "RANK is 1, so WORLD_SIZE must be set"},
      {{{"WORLD_SIZE", "2"}}, "so RANK must be set"},
      {{{"RANK", "2"}, {"WORLD_SIZE", "2"}}, "RANK is \"2\", but must be a whole number from 0 to 1"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "two"}}, "WORLD_SIZE is \"two\""},
      {{{"RANK", "0"}, {"WORLD_SIZE", "2"}}, "so MASTER_PORT must be set"},
      {With(kByHand, {{"MASTER_PORT", "70000"}}), "MASTER_PORT is \"70000\""},
      {With(kByHand, {{"MASTER_ADDR", "gpu01"}, {"LOCAL_RANK", "1"}}), "so LOCAL_WORLD_SIZE must be set"},
      {With(kTorchrun, {{"LOCAL_WORLD_SIZE", "5"}}), "LOCAL_WORLD_SIZE is \"5\""},
      {With(kTorchrun, {{"LOCAL_RANK", "2"}}), "LOCAL_RANK is \"2\""},
      {With(kOpenMpi, {{"OMPI_COMM_WORLD_SIZE", "6"}}), "so MASTER_ADDR must be set"},
  };
  for (const auto& [variables, message] : cases)
    EXPECT_TRUE(Refuses(TryToRead(variables).status(), {message}));
}

}  // namespace
}  // namespace sluice

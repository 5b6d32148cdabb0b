#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

namespace sluice {

// Runs a function in a forked process, which dies with the test. No other thread may be running.
class ChildProcess {
 public:
  // The child exits with what `body` returns, or with 99 if an expectation in it failed.
  explicit ChildProcess(const std::function<int()>& body);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  pid_t pid() const { return pid_; }

  // Reads its stdout and stderr until they hold `text`. False if they end without it.
  bool AwaitOutput(const std::string& text);
  // Waits until it and all that it started have ended. Returns its exit status, or minus its fatal signal.
  int Wait();
  const std::string& output() const { return output_; }

 private:
  bool ReadMore();

  pid_t pid_;
  int pipe_;
  std::string output_;
};

}  // namespace sluice

// Text for people, and JSON for their scripts.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace sluice {

// To stdout, at once.
void Print(std::string_view text);

// To stderr.
void Notice(const std::string& text);

std::string FormatSeconds(double seconds);  // "8.2 s", "3m07s", "2h05m"

// One line of JSON, with its keys in the order given.
class JsonLine {
 public:
  JsonLine& Add(std::string_view key, int64_t value);
  // JSON has no NaN or infinity, so they become null.
  JsonLine& Add(std::string_view key, double value);
  JsonLine& Add(std::string_view key, float value);
  JsonLine& Add(std::string_view key, std::string_view text);
  JsonLine& AddFlag(std::string_view key, bool value) { return AddRaw(key, value ? "true" : "false"); }
  std::string Finish() const { return text_ + "}\n"; }

 private:
  JsonLine& AddRaw(std::string_view key, std::string_view value);

  std::string text_ = "{";
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  // The time since the last lap or the start, to the microsecond.
  double LapMilliseconds();

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// On a terminal, a bar that is redrawn in place; otherwise a plain line every few seconds.
class Progress {
 public:
  // `done` steps are behind it already. Any `remedy` is said once, if training keeps waiting for data.
  Progress(int64_t done, int64_t steps, int64_t steps_per_epoch, std::string remedy);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  // Leaves the cursor on a fresh line, for an error that may follow.
  ~Progress();

  // Steps count from 1. `waiting_ms` is the part of the step's time in which its batch was not ready.
  void Step(int64_t step, int64_t samples, double loss, double rate, double milliseconds, double waiting_ms);
  // A line that stays.
  void Say(std::string_view line);

 private:
  // Sums over steps.
  struct Window {
    int64_t steps = 0;
    int64_t samples = 0;
    double loss = 0;
    double seconds = 0;
    double waiting_seconds = 0;

    void Add(const Window& other);
    // In per cent, or 0 if that is too little to mention.
    double Waiting() const;
  };

  void DrawBar(int64_t step, const std::string& figures);

  int64_t first_step_;
  int64_t steps_;
  int64_t steps_per_epoch_;  // 0 if there are no epochs.
  bool terminal_;
  bool bar_shown_ = false;
  double step_seconds_ = 0;  // Smoothed.
  Window window_;            // Since the last update.
  Window whole_;             // Without the first step.
  std::string remedy_;
};

}  // namespace sluice

#include "job/train/report.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "job/config/scalars.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";
constexpr double kSecondsBetweenBars = 0.2;
constexpr double kSecondsBetweenLines = 5;
constexpr double kNotableWaiting = 0.1;
constexpr int64_t kWideColumns = 100;  // A narrower terminal has no room for both the bar and the speed.
constexpr int64_t kStepsBeforeRemedy = 10;

// Names from a model's file need not be UTF-8.
std::string Quoted(std::string_view text) {
  const auto plain = [](char letter) { return absl::ascii_isalnum(letter) || letter == '_'; };
  if (std::ranges::all_of(text, plain)) return absl::StrCat("\"", text, "\"");
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

bool CanRedraw() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

int64_t TerminalColumns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void Print(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

void Notice(const std::string& text) { std::fprintf(stderr, "sluice: %s\n", text.c_str()); }

std::string FormatSeconds(double seconds) {
  if (seconds < 100) return absl::StrFormat("%.1f s", seconds);
  const bool hours = seconds >= 3600;
  const double small = std::floor(hours ? seconds / 60 : seconds);
  return absl::StrFormat("%.0f%c%02.0f%c", std::floor(small / 60), hours ? 'h' : 'm', std::fmod(small, 60),
                         hours ? 'm' : 's');
}

JsonLine& JsonLine::Add(std::string_view key, int64_t value) { return AddRaw(key, absl::StrCat(value)); }

JsonLine& JsonLine::Add(std::string_view key, double value) {
  return AddRaw(key, std::isfinite(value) ? FormatNumber(value) : "null");
}

JsonLine& JsonLine::Add(std::string_view key, float value) {
  return AddRaw(key, std::isfinite(value) ? FormatNumber(value) : "null");
}

JsonLine& JsonLine::Add(std::string_view key, std::string_view text) { return AddRaw(key, Quoted(text)); }

JsonLine& JsonLine::AddRaw(std::string_view key, std::string_view value) {
  absl::StrAppend(&text_, text_.size() > 1 ? ", " : "", Quoted(key), ": ", value);
  return *this;
}

double Stopwatch::LapMilliseconds() {
  const Clock::time_point previous = std::exchange(start_, Clock::now());
  return static_cast<double>(std::chrono::ceil<std::chrono::microseconds>(start_ - previous).count()) / 1000;
}

void Progress::Window::Add(const Window& other) {
  *this = {steps + other.steps, samples + other.samples, loss + other.loss, seconds + other.seconds,
           waiting_seconds + other.waiting_seconds};
}

double Progress::Window::Waiting() const {
  return waiting_seconds > kNotableWaiting * seconds ? 100 * waiting_seconds / seconds : 0;
}

Progress::Progress(int64_t done, int64_t steps, int64_t steps_per_epoch, std::string remedy)
    : first_step_(done + 1),
      steps_(steps),
      steps_per_epoch_(steps_per_epoch),
      terminal_(CanRedraw()),
      remedy_(std::move(remedy)) {}

Progress::~Progress() {
  if (bar_shown_) Print("\n");
}

void Progress::Step(int64_t step, int64_t samples, double loss, double rate, double milliseconds,
                    double waiting_ms) {
  // Nothing runs beside the loading of the first batch, however fast the loader is.
  const bool first = step == first_step_;
  const Window one{1, samples, loss, milliseconds / 1000,
                   first ? 0 : std::min(waiting_ms, milliseconds) / 1000};
  window_.Add(one);
  if (!first) whole_.Add(one);
  if (!remedy_.empty() && whole_.steps >= kStepsBeforeRemedy && whole_.Waiting() > 0) {
    Say(absl::StrFormat("note: training is waiting for data %.0f%% of the time; %s", whole_.Waiting(),
                        std::exchange(remedy_, "")));
  }
  const bool due = window_.seconds >= (terminal_ ? kSecondsBetweenBars : kSecondsBetweenLines);
  if (!due && !first && step != steps_) return;

  const Window window = std::exchange(window_, {});
  const auto count = static_cast<double>(window.steps);
  // The first step is no guide to the others.
  const double weight = step - window.steps <= first_step_ ? 1 : 0.3;
  step_seconds_ = std::lerp(step_seconds_, window.seconds / count, weight);
  const std::string epoch =
      steps_per_epoch_ > 0 ? absl::StrCat("  epoch ", (step - 1) / steps_per_epoch_ + 1) : "";
  std::string figures =
      absl::StrFormat("step %d/%d%s  loss %.4f  lr %.3g", step, steps_, epoch, window.loss / count, rate);
  if (!terminal_ || TerminalColumns() >= kWideColumns)
    absl::StrAppendFormat(&figures, "  %.1f samples/s", static_cast<double>(window.samples) / window.seconds);
  absl::StrAppend(&figures, "  ", FormatSeconds(step_seconds_ * static_cast<double>(steps_ - step)), " left");
  if (window.Waiting() > 0) absl::StrAppendFormat(&figures, "  waiting for data %.0f%%", window.Waiting());
  if (terminal_) return DrawBar(step, figures);
  Say(figures);
}

void Progress::Say(std::string_view line) {
  Print(absl::StrCat(std::exchange(bar_shown_, false) ? kClearLine : "", line, "\n"));
}

void Progress::DrawBar(int64_t step, const std::string& figures) {
  const int64_t figure_columns = TerminalColumns() >= kWideColumns ? 86 : 66;
  constexpr int64_t kBracketColumns = 3;
  // A line that wrapped could not be drawn over.
  const int64_t columns = TerminalColumns() - 1;
  const int64_t width =
      std::clamp<int64_t>(columns - std::max(figure_columns, std::ssize(figures) + kBracketColumns), 0, 30);
  const int64_t filled = width * step / steps_;
  const std::string bar =
      width == 0 ? "" : absl::StrCat("[", std::string(filled, '='), std::string(width - filled, ' '), "] ");
  Print(absl::StrCat(kClearLine, (bar + figures).substr(0, columns)));
  bar_shown_ = true;
}

}  // namespace sluice

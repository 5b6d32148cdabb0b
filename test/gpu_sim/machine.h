// The state behind every simulated library, and the rules that they all share.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <string_view>
#include <thread>

#include "absl/strings/str_cat.h"
#include "test/gpu_sim/simulation.h"
#include "test/gpu_sim/timeline.h"

namespace sluice::gpu_sim {

// What an event holds.
struct Mark {
  Timeline* timeline = nullptr;
  Clock clock;
  std::optional<size_t> captured;  // Its step in a recording.

  int64_t tick() const { return clock.At(timeline); }
};

// Says, while Kernel::Launch runs on this thread, which memory the op was given. A launch of one of our own
// kernels counts as touching all of it; ASan shows that they touch no more.
class OpScope {
 public:
  OpScope(std::string name, std::vector<Access> operands);
  ~OpScope();
  static const OpScope* Current();

  const std::string name;
  const std::vector<Access> operands;
};

// What a stream was given during a capture, with the arguments that it had then.
struct Recording {
  int gpu = 0;
  // Work, or else a record, or a wait for the record that is step `awaited`.
  struct Step {
    Timeline* side = nullptr;  // Null on the stream that began the capture.
    std::optional<Work> work;
    std::optional<size_t> awaited;
    std::optional<Mark>* external = nullptr;  // Where each launch leaves the record.
  };
  std::vector<Step> steps;
  Counts counts;
};

// Reached only through a Call.
class Machine {
 public:
  static constexpr int64_t kMemoryBytes = int64_t{80} << 30;

  explicit Machine(Options options);
  ~Machine();

  const Options& options() const { return options_; }
  const std::vector<Fault>& faults() const { return faults_; }
  // Those of the calling thread's capture, if it has one.
  Counts& counts();
  std::set<const void*>& launched() { return launched_; }
  // Below `limit`, or 0 with seed 0.
  int64_t Random(int64_t limit);

  template <typename... Parts>
  void Report(FaultKind kind, const Parts&... parts) {
    AddFault({kind, absl::StrCat(parts...)});
  }

  // ---- Devices

  void Attach(int gpu);
  // The calling thread's. One that never attached has a fault, and gets GPU 0 as it would from CUDA.
  int CurrentGpu(std::string_view call);
  void ExpectGpu(int gpu, std::string_view call);

  void Wreck() { wrecked_ = true; }
  bool wrecked() const { return wrecked_; }

  // ---- Calls that may wait for running kernels

  void SetWarm(bool warm) { warm_ = warm; }
  void Stall(int gpu, std::string_view call);
  // The first use of `code` on a GPU stalls.
  void Load(int gpu, const void* code, std::string_view name);
  void Unload(const void* code);

  // ---- Memory

  // Null if the GPU is full.
  void* Allocate(int64_t bytes, bool pinned);
  void Free(void* address, bool pinned);
  int64_t FreeBytes(int gpu) const { return kMemoryBytes - gpus_[gpu].used_bytes; }
  bool IsPinned(const void* address) const;
  void HostAccess(const Access& access);

  // ---- Streams

  Timeline* CreateTimeline();
  // Checks the work against all that it is not ordered after, and queues it; or keeps it, during a capture.
  // Then `compute` runs at each replay, so it must hold copies of its arguments.
  void Submit(Timeline* timeline, Work work);
  Mark Record(Timeline* timeline);
  // False outside a capture.
  bool RecordAtEachLaunch(Timeline* timeline, std::optional<Mark>& mark);
  void Wait(Timeline* timeline, const Mark& mark);
  // Whether the work before the mark is finished. It runs now if the host has stopped giving work.
  bool Poll(const Mark& mark);
  void Synchronize(Timeline* timeline);

  // ---- Capture, in thread-local mode

  // False if the stream or the thread already has one.
  bool BeginCapture(Timeline* timeline);
  // Nothing if there is none, or if a fault has spoilt it.
  std::optional<Recording> EndCapture(Timeline* timeline);
  bool IsCapturing(const Timeline* timeline) { return CaptureOf(timeline) != nullptr; }
  // For a call that no capture may see: that of the calling thread, or that of `timeline`. Spoils it.
  bool ForbidInCapture(std::string_view call, const Timeline* timeline = nullptr);
  // As if each piece were submitted now, but for one launch.
  void Replay(Timeline* timeline, const Recording& recording);

 private:
  friend class Call;
  using Time = std::chrono::steady_clock::time_point;

  struct Allocation {
    int64_t bytes;
    int gpu;
    bool pinned;
  };
  struct Gpu {
    std::deque<Timeline> timelines;
    // What the rank's threads have seen to be finished. Their own locks are unseen, so they share one clock.
    Clock host;
    Time last_submission;
    int64_t used_bytes = 0;
  };

  struct Capture {
    std::thread::id thread;
    Recording recording;
    bool spoilt = false;
    Timeline* side = nullptr;  // The one other stream that may join it.
    size_t joined = 0;         // The first stream has waited for the side's steps before this.
  };

  void AddFault(Fault fault);
  Capture* OwnCapture();
  Capture* CaptureOf(const Timeline* timeline);
  // False if `timeline` is not being captured.
  bool Keep(Timeline* timeline, Work& work);
  void Enqueue(Timeline* timeline, Work work);
  bool IsMapped(const Allocation& allocation) const { return !options_.arithmetic && !allocation.pinned; }
  const Allocation* Find(const Access& access) const;
  bool CheckPlace(const Timeline& timeline, const std::string& name, const Access& access);
  void CheckOrder(int gpu, const Clock& clock, const std::string& name, const Access& access);
  // Under ASan, makes all GPU memory but `operands` unaddressable while `run` runs.
  void Confine(const std::vector<Access>& operands, const std::function<void()>& run) const;
  void Learn(const Mark& mark);

  Options options_;
  std::mutex mutex_;
  std::mt19937_64 random_;
  std::vector<Gpu> gpus_;
  std::map<const void*, Allocation> allocations_;
  std::set<std::pair<const void*, int>> loaded_;
  std::map<const Timeline*, Capture> captures_;
  bool warm_ = false;
  bool wrecked_ = false;
  std::vector<Fault> faults_;
  Counts counts_;
  std::set<const void*> launched_;
};

// Holds the machine's lock for one call into a simulated library.
class Call {
 public:
  Call();
  Machine* operator->() const { return machine_; }
  Machine& operator*() const { return *machine_; }

 private:
  Machine* machine_;
  std::lock_guard<std::mutex> lock_;
};

}  // namespace sluice::gpu_sim

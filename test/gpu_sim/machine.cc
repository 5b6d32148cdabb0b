#include "test/gpu_sim/machine.h"

#include <glog/logging.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>

namespace sluice::gpu_sim {
namespace {

using std::chrono::steady_clock;

constexpr int kFaultsOfEachKind = 3;
// A host that has given no work for this long is taken to be waiting.
constexpr std::chrono::milliseconds kPatience{2};
constexpr std::chrono::seconds kDeadlock{30};

Machine* current_machine = nullptr;
// A thread may outlive a machine, and is not attached to the next.
int generation = 0;
thread_local int attached_generation = 0;
thread_local int attached_gpu = 0;
thread_local const OpScope* current_op = nullptr;

bool Covers(const Access& outer, const Access& inner) {
  return outer.begin() <= inner.begin() && inner.end() <= outer.end() && (outer.writes || !inner.writes);
}

Counts Sum(const Counts& a, const Counts& b) {
  using Fields = std::array<int64_t, sizeof(Counts) / sizeof(int64_t)>;
  auto sum = std::bit_cast<Fields>(a);
  std::ranges::transform(sum, std::bit_cast<Fields>(b), sum.begin(), std::plus());
  return std::bit_cast<Counts>(sum);
}

}  // namespace

OpScope::OpScope(std::string name, std::vector<Access> operands)
    : name(std::move(name)), operands(std::move(operands)) {
  current_op = this;
}
OpScope::~OpScope() { current_op = nullptr; }
const OpScope* OpScope::Current() { return current_op; }

Call::Call() : machine_(CHECK_NOTNULL(current_machine)), lock_(machine_->mutex_) {}

Machine::Machine(Options options)
    : options_(std::move(options)), random_(options_.seed), gpus_(options_.gpus) {
  CHECK(current_machine == nullptr) << "one simulation at a time";
  current_machine = this;
  ++generation;
}

Machine::~Machine() {
  CHECK(allocations_.empty()) << allocations_.size() << " allocations were never freed";
  current_machine = nullptr;
}

int64_t Machine::Random(int64_t limit) {
  return options_.seed == 0 ? 0 : static_cast<int64_t>(random_() % limit);
}

void Machine::AddFault(Fault fault) {
  if (std::ranges::count(faults_, fault.kind, &Fault::kind) < kFaultsOfEachKind)
    faults_.push_back(std::move(fault));
}

void Machine::Attach(int gpu) {
  attached_generation = generation;
  attached_gpu = gpu;
}

int Machine::CurrentGpu(std::string_view call) {
  if (attached_generation == generation) return attached_gpu;
  Report(FaultKind::kWrongDevice, call, " on a thread that has chosen no GPU");
  return 0;
}

void Machine::ExpectGpu(int gpu, std::string_view call) {
  const int current = CurrentGpu(call);
  if (current != gpu)
    Report(FaultKind::kWrongDevice, call, " is for GPU ", gpu, ", on a thread of GPU ", current);
}

void Machine::Stall(int gpu, std::string_view call) {
  ForbidInCapture(call);
  if (warm_) Report(FaultKind::kStall, call, " in a warm step");
  if (current_op != nullptr) Report(FaultKind::kStall, call, " in a launch of ", current_op->name);
  for (const Timeline& timeline : gpus_[gpu].timelines) {
    if (timeline.last_collective() > timeline.finished()) {
      Report(FaultKind::kStall, call, " while a collective may be running on ", timeline.name());
    }
  }
}

void Machine::Load(int gpu, const void* code, std::string_view name) {
  if (loaded_.emplace(code, gpu).second) Stall(gpu, absl::StrCat("the first use of ", name));
}

void Machine::Unload(const void* code) {
  for (int gpu = 0; gpu < options_.gpus; ++gpu) loaded_.erase({code, gpu});
}

void* Machine::Allocate(int64_t bytes, bool pinned) {
  const Allocation allocation{bytes, CurrentGpu("an allocation"), pinned};
  Stall(allocation.gpu, "an allocation");
  if (!pinned && bytes > FreeBytes(allocation.gpu)) return nullptr;
  void* address = nullptr;
  if (IsMapped(allocation)) {
    // The host crashes if it touches this, as it would with a GPU's.
    address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    PCHECK(address != MAP_FAILED);
  } else {
    CHECK_EQ(posix_memalign(&address, kBufferAlignment, bytes), 0);
    if (options_.arithmetic) std::memset(address, 0xFF, bytes);  // NaN
  }
  if (!pinned) gpus_[allocation.gpu].used_bytes += bytes;
  allocations_[address] = allocation;
  return address;
}

void Machine::Free(void* address, bool pinned) {
  const auto found = allocations_.find(address);
  if (found == allocations_.end() || found->second.pinned != pinned) {
    return Report(FaultKind::kMisuse, "freeing what was not allocated in that way");
  }
  const Allocation allocation = found->second;
  ExpectGpu(allocation.gpu, "freeing memory");
  Stall(allocation.gpu, "freeing memory");
  // It waits for the whole GPU.
  Gpu& gpu = gpus_[allocation.gpu];
  // NOLINTNEXTLINE(modernize-loop-convert): another thread may add a stream while this one waits.
  for (size_t i = 0; i < gpu.timelines.size(); ++i) Synchronize(&gpu.timelines[i]);
  if (!pinned) gpu.used_bytes -= allocation.bytes;
  allocations_.erase(address);
  if (IsMapped(allocation)) {
    munmap(address, allocation.bytes);
  } else {
    std::free(address);
  }
}

const Machine::Allocation* Machine::Find(const Access& access) const {
  auto entry = allocations_.upper_bound(access.address);
  if (entry == allocations_.begin()) return nullptr;
  --entry;
  return Covers({entry->first, entry->second.bytes, true}, access) ? &entry->second : nullptr;
}

bool Machine::IsPinned(const void* address) const {
  const Allocation* allocation = Find({address, 1});
  return allocation != nullptr && allocation->pinned;
}

void Machine::Confine(const std::vector<Access>& operands, const std::function<void()>& run) const {
  for (const auto& [address, allocation] : allocations_) {
    // Other threads may be using pinned memory.
    if (!allocation.pinned) ASAN_POISON_MEMORY_REGION(address, allocation.bytes);
  }
  for (const Access& operand : operands) ASAN_UNPOISON_MEMORY_REGION(operand.address, operand.bytes);
  run();
  for (const auto& [address, allocation] : allocations_)
    ASAN_UNPOISON_MEMORY_REGION(address, allocation.bytes);
}

void Machine::HostAccess(const Access& access) {
  if (access.bytes == 0) return;
  const Allocation* allocation = Find(access);
  if (allocation == nullptr || !allocation->pinned)
    return Report(FaultKind::kMisuse, "the host's buffer is not pinned");
  CheckOrder(allocation->gpu, gpus_[allocation->gpu].host, "the host", access);
}

bool Machine::CheckPlace(const Timeline& timeline, const std::string& name, const Access& access) {
  const Allocation* allocation = Find(access);
  if (allocation == nullptr) {
    Report(FaultKind::kMisuse, name, " touches ", access.bytes, " bytes that are in no one allocation");
    return false;
  }
  if (allocation->gpu != timeline.gpu()) {
    Report(FaultKind::kWrongDevice, name, " touches memory of GPU ", allocation->gpu);
  }
  if (current_op != nullptr && std::ranges::none_of(current_op->operands, [&](const Access& operand) {
        return Covers(operand, access);
      })) {
    Report(FaultKind::kMisuse, name, " goes outside the operands of ", current_op->name);
  }
  return true;
}

void Machine::CheckOrder(int gpu, const Clock& clock, const std::string& name, const Access& access) {
  for (const Timeline& other : gpus_[gpu].timelines) {
    if (const auto conflict = other.ConflictAfter(clock.At(&other), access)) {
      Report(FaultKind::kUnorderedAccess, name, access.writes ? " writes" : " reads", " memory that ",
             *conflict, " on ", other.name(), " may still be using");
    }
  }
}

Timeline* Machine::CreateTimeline() {
  const int gpu = CurrentGpu("making a stream");
  Stall(gpu, "making a stream");
  std::deque<Timeline>& timelines = gpus_[gpu].timelines;
  return &timelines.emplace_back(gpu, static_cast<int>(timelines.size()));
}

void Machine::Submit(Timeline* timeline, Work work) {
  if (Keep(timeline, work)) return;
  ++counts_.launches;
  Enqueue(timeline, std::move(work));
}

void Machine::Enqueue(Timeline* timeline, Work work) {
  if (timeline == nullptr) return Report(FaultKind::kMisuse, work.name, " on the default stream");
  ExpectGpu(timeline->gpu(), work.name);
  if (work.queue) std::exchange(work.queue, nullptr)(work, timeline);
  Gpu& gpu = gpus_[timeline->gpu()];
  gpu.last_submission = steady_clock::now();
  timeline->clock().Join(gpu.host);

  const std::string name = absl::StrCat(work.name, " on ", timeline->name());
  std::erase_if(work.accesses, [](const Access& access) { return access.bytes == 0; });
  for (const Access& access : work.accesses) {
    if (!CheckPlace(*timeline, name, access)) work.compute = nullptr;
    CheckOrder(timeline->gpu(), timeline->clock(), name, access);
  }
  // NCCL's kernels on one GPU may deadlock if they can start in either order.
  for (const Timeline& other : gpu.timelines) {
    if (work.collective && other.last_collective() > timeline->clock().At(&other))
      Report(FaultKind::kCollectiveOrder, name, " is not ordered after a collective on ", other.name());
  }
  // What our kernels touch in a trial is not known.
  if (work.compute && !work.accesses.empty()) {
    work.compute = [this, accesses = work.accesses, compute = work.compute] { Confine(accesses, compute); };
  }
  timeline->Append(std::move(work));

  if (Random(8) == 1) {
    Timeline& early = gpu.timelines[Random(std::ssize(gpu.timelines))];
    early.RunTo(early.submitted() - Random(4));
  }
}

Mark Machine::Record(Timeline* timeline) {
  if (Capture* capture = CaptureOf(timeline)) {
    capture->recording.steps.push_back({timeline == capture->side ? timeline : nullptr});
    return {.timeline = timeline, .captured = capture->recording.steps.size() - 1};
  }
  ForbidInCapture("a record on another stream");
  Enqueue(timeline, {.name = "a record"});
  return {timeline, timeline->clock()};
}

bool Machine::RecordAtEachLaunch(Timeline* timeline, std::optional<Mark>& mark) {
  if (!IsCapturing(timeline)) return false;
  CaptureOf(timeline)->recording.steps[*Record(timeline).captured].external = &mark;
  return true;
}

void Machine::Wait(Timeline* timeline, const Mark& mark) {
  if (mark.captured) {
    Capture* capture = CaptureOf(mark.timeline);
    if (capture == nullptr)
      return Report(FaultKind::kIllegalInCapture, "a wait for an event of a capture that has ended");
    if (!captures_.contains(timeline)) capture->side = timeline;
    if (mark.timeline == capture->side) capture->joined = std::max(capture->joined, *mark.captured);
    capture->recording.steps.push_back(
        {timeline == capture->side ? timeline : nullptr, std::nullopt, mark.captured});
    return;
  }
  if (ForbidInCapture("a wait for work that is not captured", timeline)) return;
  Enqueue(timeline, {.name = "a wait",
                     .ready = [from = mark.timeline, tick = mark.tick()] { return from->RunTo(tick); }});
  timeline->clock().Join(mark.clock);
}

void Machine::Learn(const Mark& mark) {
  Gpu& gpu = gpus_[mark.timeline->gpu()];
  gpu.host.Join(mark.clock);
  for (Timeline& timeline : gpu.timelines) timeline.Forget(gpu.host.At(&timeline));
}

bool Machine::Poll(const Mark& mark) {
  if (mark.captured) {
    Report(FaultKind::kIllegalInCapture, "a query of a captured event");
    return true;
  }
  if (steady_clock::now() - gpus_[mark.timeline->gpu()].last_submission > kPatience)
    mark.timeline->RunTo(mark.tick());
  if (mark.timeline->finished() < mark.tick()) return false;
  Learn(mark);
  return true;
}

void Machine::Synchronize(Timeline* timeline) {
  const Mark mark{timeline, timeline->clock()};
  const Time start = steady_clock::now();
  while (!timeline->RunTo(mark.tick())) {
    CHECK(steady_clock::now() - start < kDeadlock)
        << "the host waits for " << timeline->name() << ", whose collective the other ranks never join";
    mutex_.unlock();
    std::this_thread::sleep_for(kPatience);
    mutex_.lock();
  }
  Learn(mark);
}

Machine::Capture* Machine::OwnCapture() {
  for (auto& [timeline, capture] : captures_) {
    if (capture.thread == std::this_thread::get_id()) return &capture;
  }
  return nullptr;
}

Machine::Capture* Machine::CaptureOf(const Timeline* timeline) {
  for (auto& [first, capture] : captures_) {
    if (timeline != nullptr && (first == timeline || capture.side == timeline)) return &capture;
  }
  return nullptr;
}

Counts& Machine::counts() {
  Capture* capture = OwnCapture();
  return capture != nullptr ? capture->recording.counts : counts_;
}

bool Machine::ForbidInCapture(std::string_view call, const Timeline* timeline) {
  Capture* capture = IsCapturing(timeline) ? CaptureOf(timeline) : OwnCapture();
  if (capture == nullptr) return false;
  capture->spoilt = true;
  Report(FaultKind::kIllegalInCapture, call, " during a capture");
  return true;
}

bool Machine::BeginCapture(Timeline* timeline) {
  if (ForbidInCapture("another capture", timeline)) return false;
  ExpectGpu(timeline->gpu(), "a capture");
  captures_[timeline] = {std::this_thread::get_id(), {.gpu = timeline->gpu()}};
  return true;
}

bool Machine::Keep(Timeline* timeline, Work& work) {
  // It would run now, and never again.
  if (!IsCapturing(timeline)) return ForbidInCapture(work.name + " on another stream");
  Capture& capture = *CaptureOf(timeline);
  // NCCL launches from a thread of its own.
  if (&capture != OwnCapture() && !work.collective)
    return ForbidInCapture(work.name + " from another thread", timeline);
  ExpectGpu(timeline->gpu(), work.name);
  // Only now is it known which op the work is for.
  for (const Access& access : work.accesses) {
    if (access.bytes > 0 && !CheckPlace(*timeline, work.name, access)) work.compute = nullptr;
  }
  capture.recording.steps.push_back({timeline == capture.side ? timeline : nullptr, std::move(work)});
  return true;
}

std::optional<Recording> Machine::EndCapture(Timeline* timeline) {
  if (!captures_.contains(timeline)) {
    Report(FaultKind::kMisuse, "ending a capture that has not begun");
    return std::nullopt;
  }
  if (&captures_.at(timeline) != OwnCapture()) ForbidInCapture("an end from another thread", timeline);
  const std::vector<Recording::Step>& steps = captures_.at(timeline).recording.steps;
  for (size_t step = captures_.at(timeline).joined + 1; step < steps.size(); ++step) {
    if (steps[step].side != nullptr)
      ForbidInCapture("an end that has not waited for another stream", timeline);
  }
  Capture capture = std::move(captures_.extract(timeline).mapped());
  if (capture.spoilt) return std::nullopt;
  return std::move(capture.recording);
}

void Machine::Replay(Timeline* timeline, const Recording& recording) {
  if (ForbidInCapture("a graph's launch", timeline)) return;
  ExpectGpu(recording.gpu, "a graph's launch");
  counts_ = Sum(counts_, recording.counts);
  ++counts_.launches;
  std::map<size_t, Mark> marks;
  for (size_t index = 0; index < recording.steps.size(); ++index) {
    const auto& [side, work, awaited, external] = recording.steps[index];
    Timeline* const own = side != nullptr ? side : timeline;
    if (work)
      Enqueue(own, *work);
    else if (awaited)
      Wait(own, marks.at(*awaited));
    else
      marks[index] = Record(own);
    if (external != nullptr) *external = marks[index];
  }
}

}  // namespace sluice::gpu_sim

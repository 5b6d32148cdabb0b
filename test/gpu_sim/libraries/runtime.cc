// The CUDA runtime's devices, memory, streams and events.
#include "test/gpu_sim/libraries/runtime.h"

#include <cstdio>
#include <cstring>
#include <optional>

using sluice::gpu_sim::Call;
using sluice::gpu_sim::FaultKind;
using sluice::gpu_sim::IfArithmetic;
using sluice::gpu_sim::Machine;
using sluice::gpu_sim::Mark;
using sluice::gpu_sim::TimelineOf;

struct CUevent_st {
  int gpu = 0;
  bool timed = false;
  std::optional<Mark> mark;
  std::chrono::steady_clock::time_point recorded;
  int64_t trial_microseconds = 0;  // Since the stream's last record or synchronisation.
};

namespace {

cudaError_t Allocate(void** address, size_t bytes, bool pinned) {
  const Call machine;
  if (machine->ForbidInCapture("an allocation")) return cudaErrorStreamCaptureUnsupported;
  *address = machine->Allocate(static_cast<int64_t>(bytes), pinned);
  return *address == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the simulated GPU refused";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = Call()->options().gpus;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "simulated H100");
  const int architecture = Call()->options().architecture;
  properties->major = architecture / 10;
  properties->minor = architecture % 10;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  const Call machine;
  if (gpu < 0 || gpu >= machine->options().gpus) return cudaErrorInvalidDevice;
  machine->Attach(gpu);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Call machine;
  *free = machine->FreeBytes(machine->CurrentGpu("cudaMemGetInfo"));
  *total = Machine::kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) { return Allocate(address, bytes, /*pinned=*/false); }

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return Allocate(address, bytes, /*pinned=*/true);
}

cudaError_t cudaFree(void* address) {
  Call()->Free(address, /*pinned=*/false);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  Call()->Free(address, /*pinned=*/true);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind != cudaMemcpyDefault) return cudaErrorInvalidMemcpyDirection;
  const Call machine;
  const auto bytes = static_cast<int64_t>(size);
  std::function<void()> copy = IfArithmetic(*machine, [=] { std::memcpy(to, from, size); });
  if (!copy && machine->IsPinned(to)) copy = [=] { std::memset(to, 0, size); };
  machine->Submit(TimelineOf(stream),
                  {.name = "a copy", .accesses = {{from, bytes, false}, {to, bytes, true}}, .compute = copy});
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  const Call machine;
  machine->Submit(TimelineOf(stream),
                  {.name = "a fill",
                   .accesses = {{to, static_cast<int64_t>(size), true}},
                   .compute = IfArithmetic(*machine, [=] { std::memset(to, value, size); })});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const Call machine;
  if (flags != cudaStreamNonBlocking)
    machine->Report(FaultKind::kMisuse, "a stream that waits for the default one");
  *stream = reinterpret_cast<cudaStream_t>(machine->CreateTimeline());
  return cudaSuccess;
}

// Its work goes on.
cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Call machine;
  machine->ExpectGpu(TimelineOf(stream)->gpu(), "cudaStreamSynchronize");
  if (machine->ForbidInCapture("cudaStreamSynchronize", TimelineOf(stream)))
    return cudaErrorStreamCaptureUnsupported;
  machine->Stall(TimelineOf(stream)->gpu(), "cudaStreamSynchronize");
  machine->Synchronize(TimelineOf(stream));
  TimelineOf(stream)->TakeTrialMicroseconds();
  return machine->wrecked() ? cudaErrorIllegalAddress : cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const Call machine;
  *event = new CUevent_st{machine->CurrentGpu("making an event"), (flags & cudaEventDisableTiming) == 0};
  // It waits for nothing, but only a trace has reason to make events as it goes.
  if (!(*event)->timed) machine->Stall((*event)->gpu, "making an event");
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Call machine;
  machine->ExpectGpu(event->gpu, "recording an event");
  event->mark = machine->Record(TimelineOf(stream));
  event->recorded = std::chrono::steady_clock::now();
  event->trial_microseconds = TimelineOf(stream)->TakeTrialMicroseconds();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  const Call machine;
  machine->ExpectGpu(event->gpu, "recording an event");
  if (flags != cudaEventRecordExternal) return cudaErrorNotSupported;
  return machine->RecordAtEachLaunch(TimelineOf(stream), event->mark) ? cudaSuccess : cudaErrorIllegalState;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Call machine;
  machine->ExpectGpu(event->gpu, "waiting for an event");
  if (event->mark) {
    machine->Wait(TimelineOf(stream), *event->mark);
  } else {
    machine->Report(FaultKind::kWaitBeforeRecord, TimelineOf(stream)->name(),
                    " waits for an event before its record");
  }
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Call machine;
  machine->ExpectGpu(event->gpu, "cudaEventQuery");
  if (machine->ForbidInCapture("cudaEventQuery")) return cudaErrorStreamCaptureUnsupported;
  return !event->mark || machine->Poll(*event->mark) ? cudaSuccess : cudaErrorNotReady;
}

// The times are those of the records, except round trial runs.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Call machine;
  for (const CUevent_st* event : {start, end}) {
    if (!event->timed || !event->mark) return cudaErrorInvalidResourceHandle;
    if (event->mark->timeline->finished() < event->mark->tick()) return cudaErrorNotReady;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  if (end->trial_microseconds > 0) *milliseconds = static_cast<float>(end->trial_microseconds) / 1000;
  if (machine->options().slowdown) *milliseconds *= static_cast<float>(machine->options().slowdown());
  return cudaSuccess;
}

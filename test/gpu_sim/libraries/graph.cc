// The CUDA runtime's stream capture and graphs.
#include <algorithm>

#include "test/gpu_sim/libraries/runtime.h"

using sluice::gpu_sim::Call;
using sluice::gpu_sim::FaultKind;
using sluice::gpu_sim::Recording;
using sluice::gpu_sim::TimelineOf;

struct CUgraph_st {
  Recording recording;
};

struct CUgraphExec_st {
  Recording recording;
};

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Call machine;
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  if (mode != cudaStreamCaptureModeThreadLocal)
    machine->Report(FaultKind::kMisuse, "a capture that is not thread-local");
  return machine->BeginCapture(TimelineOf(stream)) ? cudaSuccess : cudaErrorIllegalState;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::optional<Recording> recording = Call()->EndCapture(TimelineOf(stream));
  *graph = recording ? new CUgraph_st{*std::move(recording)} : nullptr;
  return *graph != nullptr ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status =
      Call()->IsCapturing(TimelineOf(stream)) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

// Making, uploading and destroying an executable graph may each allocate or free memory.
// NOLINTNEXTLINE(google-runtime-int): CUDA's own signature.
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  if (graph == nullptr || flags != 0) return cudaErrorInvalidValue;
  const Call machine;
  machine->ExpectGpu(graph->recording.gpu, "cudaGraphInstantiate");
  machine->Stall(graph->recording.gpu, "cudaGraphInstantiate");
  if (machine->options().refuses_graphs || machine->options().refuses_graphs_on == graph->recording.gpu)
    return cudaErrorMemoryAllocation;
  *executable = new CUgraphExec_st{graph->recording};
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  Call()->Load(TimelineOf(stream)->gpu(), executable, "a graph");
  return cudaSuccess;
}

// Launches that are under way go on.
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  const Call machine;
  // CUDA frees one that is stuck in a collective only once that has ended, and an abort needs it gone.
  const auto is_collective = [](const Recording::Step& step) { return step.work && step.work->collective; };
  if (std::ranges::none_of(executable->recording.steps, is_collective))
    machine->Stall(executable->recording.gpu, "cudaGraphExecDestroy");
  machine->Unload(executable);
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const Call machine;
  machine->Load(executable->recording.gpu, executable, "a graph");
  machine->Replay(TimelineOf(stream), executable->recording);
  return cudaSuccess;
}

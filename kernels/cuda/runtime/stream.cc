#include "kernels/cuda/runtime/stream.h"

#include "kernels/cuda/switches.h"

namespace sluice::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(cudaEvent_t event) : event_(event) {}

  absl::StatusOr<bool> Done() override {
    const cudaError_t state = cudaEventQuery(get());
    if (state == cudaErrorNotReady) {
      cudaGetLastError();  // No error, but some runtimes keep it as one.
      return false;
    }
    RETURN_IF_ERROR(Check(state, "work on the GPU failed"));
    return true;
  }

  absl::StatusOr<double> SecondsSince(const Event& earlier) override {
    float milliseconds = 0;
    RETURN_IF_ERROR(
        Check(cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).get(), get()),
              "cudaEventElapsedTime"));
    return milliseconds / 1e3;
  }

  cudaEvent_t get() const { return event_.get(); }

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

class CudaReplay final : public Replay {
 public:
  CudaReplay(cudaGraphExec_t graph, cudaStream_t stream) : graph_(graph), stream_(stream) {}

  absl::Status Launch() override { return Check(cudaGraphLaunch(graph_.get(), stream_), "cudaGraphLaunch"); }

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
  cudaStream_t stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> CreateStream() {
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate"));
  return std::make_unique<CudaStream>(stream);
}

absl::StatusOr<std::unique_ptr<Event>> CreateEvent(bool timed) {
  cudaEvent_t event = nullptr;
  RETURN_IF_ERROR(Check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
                        "cudaEventCreate"));
  return std::make_unique<CudaEvent>(event);
}

absl::Status CudaStream::Copy(void* destination, const void* source, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return Check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, get()), "cudaMemcpyAsync");
}

absl::Status CudaStream::Zero(void* destination, int64_t bytes) const {
  if (bytes == 0) return absl::OkStatus();
  return Check(cudaMemsetAsync(destination, 0, bytes, get()), "cudaMemsetAsync");
}

absl::Status CudaStream::Record(Event& event) {
  return Check(cudaEventRecord(static_cast<CudaEvent&>(event).get(), get()), "cudaEventRecord");
}

absl::Status CudaStream::Wait(Event& event) {
  return Check(cudaStreamWaitEvent(get(), static_cast<CudaEvent&>(event).get(), cudaEventWaitDefault),
               "cudaStreamWaitEvent");
}

absl::Status CudaStream::Synchronize() {
  return Check(cudaStreamSynchronize(get()), "work on the GPU failed");
}

absl::Status CudaStream::RecordForHost(Event& event) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  RETURN_IF_ERROR(Check(cudaStreamIsCapturing(get(), &status), "cudaStreamIsCapturing"));
  if (status == cudaStreamCaptureStatusNone) return Record(event);
  return Check(cudaEventRecordWithFlags(static_cast<CudaEvent&>(event).get(), get(), cudaEventRecordExternal),
               "cudaEventRecordWithFlags");
}

absl::StatusOr<std::unique_ptr<Replay>> CudaStream::Capture(absl::FunctionRef<absl::Status()> issue) {
  if (!Enabled(Optimization::kGraphs)) return nullptr;
  // The global mode would forbid other threads, such as a predictor's other calls, to allocate meanwhile.
  RETURN_IF_ERROR(
      Check(cudaStreamBeginCapture(get(), cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture"));
  absl::Status status = issue();
  // Also after an error, since only this gives the stream back.
  cudaGraph_t captured = nullptr;
  status.Update(Check(cudaStreamEndCapture(get(), &captured), "cudaStreamEndCapture"));
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
  RETURN_IF_ERROR(status);

  cudaGraphExec_t executable = nullptr;
  RETURN_IF_ERROR(Check(cudaGraphInstantiate(&executable, graph.get(), 0), "cudaGraphInstantiate"));
  auto replay = std::make_unique<CudaReplay>(executable, get());
  // Or else its first launch would do this, in a step.
  RETURN_IF_ERROR(Check(cudaGraphUpload(executable, get()), "cudaGraphUpload"));
  return replay;
}

}  // namespace sluice::cuda

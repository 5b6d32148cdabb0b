// The calls of the CUDA runtime that only cudnn-frontend links.
#include <cuda_runtime_api.h>
#include <glog/logging.h>

// It asks for the driver's calls to give a thread a context, and does without.
cudaError_t cudaGetDriverEntryPointByVersion(const char* /*symbol*/, void** /*function*/,
                                             unsigned /*version*/,
                                             unsigned long long /*flags*/,  // NOLINT(google-runtime-int)
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  return cudaErrorNotSupported;
}

// The parts of it that we use must make none of these.
#define SLUICE_UNUSED_CALL(name, ...) \
  cudaError_t name(__VA_ARGS__) { LOG(FATAL) << #name " is not simulated"; }
SLUICE_UNUSED_CALL(cudaDeviceGetAttribute, int*, cudaDeviceAttr, int)
SLUICE_UNUSED_CALL(cudaDeviceSynchronize)
SLUICE_UNUSED_CALL(cudaEventCreate, cudaEvent_t*)
SLUICE_UNUSED_CALL(cudaEventSynchronize, cudaEvent_t)
SLUICE_UNUSED_CALL(cudaGetDevice, int*)
SLUICE_UNUSED_CALL(cudaGraphRetainUserObject, cudaGraph_t, cudaUserObject_t, unsigned, unsigned)
SLUICE_UNUSED_CALL(cudaKernelSetAttributeForDevice, cudaKernel_t, cudaFuncAttribute, int, int)
SLUICE_UNUSED_CALL(cudaLibraryUnload, cudaLibrary_t)
SLUICE_UNUSED_CALL(cudaPointerGetAttributes, cudaPointerAttributes*, const void*)
// NOLINTNEXTLINE(google-runtime-int)
SLUICE_UNUSED_CALL(cudaStreamGetCaptureInfo, cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                   cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*)
SLUICE_UNUSED_CALL(cudaThreadExchangeStreamCaptureMode, cudaStreamCaptureMode*)
SLUICE_UNUSED_CALL(cudaUserObjectCreate, cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned)
SLUICE_UNUSED_CALL(cudaUserObjectRelease, cudaUserObject_t, unsigned)

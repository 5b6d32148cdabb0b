// cuDNN compiles some engines, such as attention's, as it builds their plans. It offers them only if the
// driver has all of these, and then hands it their code.
namespace {

constexpr int kNotSupported = 801;
char token = 0;

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuLibraryLoadData(void** library) {
  *library = &token;
  return 0;
}

int cuLibraryGetKernel(void** kernel) {
  *kernel = &token;
  return 0;
}

int cuLibraryUnload() { return 0; }

#define SLUICE_UNUSED_CALL(name) \
  int name() { return kNotSupported; }
SLUICE_UNUSED_CALL(cuCtxGetCurrent)
SLUICE_UNUSED_CALL(cuCtxGetLimit)
SLUICE_UNUSED_CALL(cuCtxPopCurrent)
SLUICE_UNUSED_CALL(cuCtxPushCurrent)
SLUICE_UNUSED_CALL(cuGetErrorName)
SLUICE_UNUSED_CALL(cuGetExportTable)  // By which NVRTC would find its cache.
SLUICE_UNUSED_CALL(cuKernelGetAttribute)
SLUICE_UNUSED_CALL(cuKernelSetAttribute)
SLUICE_UNUSED_CALL(cuLaunchCooperativeKernel)
SLUICE_UNUSED_CALL(cuLaunchKernel)
SLUICE_UNUSED_CALL(cuLaunchKernelEx)
SLUICE_UNUSED_CALL(cuLibraryLoadFromFile)
SLUICE_UNUSED_CALL(cuLinkAddData)
SLUICE_UNUSED_CALL(cuLinkComplete)
SLUICE_UNUSED_CALL(cuLinkCreate)
SLUICE_UNUSED_CALL(cuLinkDestroy)
SLUICE_UNUSED_CALL(cuOccupancyMaxPotentialClusterSize)
SLUICE_UNUSED_CALL(cuStreamGetCtx)
}

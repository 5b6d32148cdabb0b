#include "test/gpu_sim/libraries/driver.h"

namespace {

constexpr int kNoDevice = 100;

int init_result = 0;
int gpus = 0;
thread_local int first_visible_gpu = 0;

}  // namespace

void sluice::gpu_sim::SetDriver(int new_init_result, int new_gpus) {
  init_result = new_init_result;
  gpus = new_gpus;
}

void sluice::gpu_sim::SetFirstVisibleGpu(int gpu) { first_visible_gpu = gpu; }

extern "C" {

int cuInit(unsigned /*flags*/) { return init_result == 0 && gpus == 0 ? kNoDevice : init_result; }

int cuDeviceGetCount(int* count) {
  *count = gpus;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = first_visible_gpu + ordinal;
  return 0;
}

int cuDeviceGetUuid_v2(char* uuid, int device) {
  for (int byte = 0; byte < 16; ++byte) uuid[byte] = static_cast<char>(device);
  return 0;
}

int cuGetErrorString(int /*result*/, const char** text) {
  *text = "a simulated error";
  return 0;
}
}

#include "test/gpu_sim/libraries/driver.h"

namespace {

constexpr int kNoDevice = 100;

int init_result = 0;
int gpus = 0;

}  // namespace

void sluice::gpu_sim::SetDriver(int new_init_result, int new_gpus) {
  init_result = new_init_result;
  gpus = new_gpus;
}

extern "C" {

int cuInit(unsigned /*flags*/) { return init_result == 0 && gpus == 0 ? kNoDevice : init_result; }

int cuDeviceGetCount(int* count) {
  *count = gpus;
  return 0;
}

int cuGetErrorString(int /*result*/, const char** text) {
  *text = "a simulated error";
  return 0;
}
}

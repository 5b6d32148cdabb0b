#include "comm/nccl/communicator.h"
#include "job/cuda/loader.h"
#include "kernels/cuda/device.h"

const sluice::CudaPlugin* SluiceCudaPluginV5() {
  static constexpr sluice::CudaPlugin kPlugin{sluice::CreateCudaDevice, sluice::CreateNcclCommunicator};
  return &kPlugin;
}

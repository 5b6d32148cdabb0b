// The plug-in's entry point, in a program that links the simulated libraries.
#include "comm/nccl/communicator.h"
#include "core/base/status.h"
#include "core/graph/op.h"
#include "core/ops/ops.h"
#include "job/cuda/loader.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/cuda/runtime/stream.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/machine.h"

namespace sluice::gpu_sim {
namespace {

std::vector<Access> OperandsOf(const KernelSpec& spec, int64_t workspace_bytes, const KernelArgs& args) {
  std::vector<Access> operands = {{args.workspace, workspace_bytes, true}};
  for (size_t i = 0; i < spec.inputs.size(); ++i)
    operands.push_back({args.inputs[i], spec.inputs[i].bytes(), false});
  for (size_t i = 0; i < spec.outputs.size(); ++i)
    operands.push_back({args.outputs[i], spec.outputs[i].bytes(), true});
  for (const Access& operand : operands) {
    if (operand.bytes > 0 && operand.begin() % kBufferAlignment != 0) {
      Call()->Report(FaultKind::kMisuse, spec.op->name, " has an operand that is not aligned");
    }
  }
  return operands;
}

// The real device, with an OpScope round each launch.
class ObservedDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    ASSIGN_OR_RETURN(auto kernel, ForwardingDevice::Prepare(spec, stream));
    const auto launch = [spec, workspace_bytes = target().WorkspaceBytes(spec), own_stream = &stream](
                            Kernel& real, Stream& stream, const KernelArgs& args) {
      if (&stream != own_stream && spec.op != &ops::kElementwise)
        Call()->Report(FaultKind::kMisuse, spec.op->name, " was prepared for another stream");
      std::vector<Access> operands = OperandsOf(spec, workspace_bytes, args);
      if (const Memory& counts = static_cast<cuda::CudaStream&>(stream).arrival_counts())
        operands.push_back({counts.get(), cuda::kArrivalBytes, true});
      const OpScope scope(std::string(spec.op->name), std::move(operands));
      return real.Launch(stream, args);
    };
    return std::make_unique<WrappedKernel>(std::move(kernel), launch);
  }
};

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int ordinal) {
  ASSIGN_OR_RETURN(auto real, CreateCudaDevice(ordinal));
  std::unique_ptr<Device> device = std::make_unique<ObservedDevice>(std::move(real));
  const auto wrap = Call()->options().wrap_device;
  return wrap ? wrap(std::move(device)) : std::move(device);
}

absl::StatusOr<std::unique_ptr<Communicator>> CreateCommunicator(Peers& peers, Device& device) {
  ASSIGN_OR_RETURN(auto communicator, CreateNcclCommunicator(peers, device));
  const auto wrap = Call()->options().wrap_communicator;
  return wrap ? wrap(std::move(communicator), peers.rank()) : std::move(communicator);
}

}  // namespace
}  // namespace sluice::gpu_sim

const sluice::CudaPlugin* SluiceCudaPluginV5() {
  static constexpr sluice::CudaPlugin kPlugin{sluice::gpu_sim::CreateDevice,
                                              sluice::gpu_sim::CreateCommunicator};
  return &kPlugin;
}

// Wraps the real cuDNN, which checks the descriptors, suggests engines and builds plans for an H100 that it
// knows only by its properties. Execution is simulated, from our copy of what each descriptor was given.
#include <cudnn_graph.h>
#include <glog/logging.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "test/gpu_sim/libraries/convolution.h"
#include "test/gpu_sim/libraries/runtime.h"

extern "C" {
decltype(cudnnBackendCreateDescriptor) __real_cudnnBackendCreateDescriptor;
decltype(cudnnBackendDestroyDescriptor) __real_cudnnBackendDestroyDescriptor;
decltype(cudnnBackendSetAttribute) __real_cudnnBackendSetAttribute;
decltype(cudnnBackendGetAttribute) __real_cudnnBackendGetAttribute;
}

struct cudnnContext {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

namespace sluice::gpu_sim {
namespace {

// From the data sheet of the H100 SXM, in the form that cuDNN exports.
constexpr std::string_view kH100 = R"({
  "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000,
  "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
  "multiProcessorCount": 132, "smClockRateKHz": 1980000, "warpSize": 32,
  "maxCtasPerSM": 32, "maxThreadsPerSM": 2048, "maxRegistersPerSM": 65536,
  "maxThreadsPerBlock": 1024, "regsPerBlock": 65536,
  "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
  "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
  "reservedSharedMemoryPerBlock": 1024,
  "totalGlobalMem": 85000000000, "memClockRateKHz": 2619000, "l2CacheSize": 52428800})";

cudnnStatus_t UseH100(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name) {
  static void* const properties = [] {
    cudnnBackendDescriptor_t made = nullptr;
    CHECK_EQ(__real_cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &made),
             CUDNN_STATUS_SUCCESS);
    CHECK_EQ(__real_cudnnBackendSetAttribute(made, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                             kH100.size(), kH100.data()),
             CUDNN_STATUS_SUCCESS);
    CHECK_EQ(cudnnBackendFinalize(made), CUDNN_STATUS_SUCCESS);
    return made;
  }();
  return __real_cudnnBackendSetAttribute(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                         static_cast<const void*>(&properties));
}

// What a descriptor was given.
struct Record {
  template <typename T>
  std::vector<T> Values(cudnnBackendAttributeName_t name) const {
    const std::string& bytes = attributes.at(name);
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void*>(values.data()), bytes.data(), bytes.size());
    return values;
  }
  const Record& Child(cudnnBackendAttributeName_t name) const;

  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, std::string> attributes;
  const Record* heuristics = nullptr;  // That filled this engine configuration.
};

// Guarded by the machine's lock.
std::map<cudnnBackendDescriptor_t, Record> records;

const Record& Record::Child(cudnnBackendAttributeName_t name) const {
  return records.at(Values<void*>(name).at(0));
}

size_t SizeOf(cudnnBackendAttributeType_t type) {
  const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR ||
                    type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return wide ? 8 : type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR ? 1 : 4;
}

struct OperationNames {
  cudnnBackendAttributeName_t convolution;
  cudnnBackendAttributeName_t alpha;
  cudnnBackendAttributeName_t beta;
  std::array<cudnnBackendAttributeName_t, 3> tensors;  // By role.
  Convolution::Role result;
};

#define SLUICE_NAMES(prefix, x, w, y, result)                                                                \
  OperationNames {                                                                                           \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_CONV_DESC,                                                   \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_BETA, \
        {CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_##x, CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_##w,   \
         CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_##y},                                                   \
        Convolution::result                                                                                  \
  }
OperationNames NamesOf(cudnnBackendDescriptorType_t type) {
  if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
    return SLUICE_NAMES(FORWARD, X, W, Y, kResponse);
  if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
    return SLUICE_NAMES(BWD_DATA, DX, W, DY, kImage);
  CHECK_EQ(type, CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR);
  return SLUICE_NAMES(BWD_FILTER, X, DW, DY, kFilter);
}

StridedTensor TensorOf(const Record& tensor, const Record& pack) {
  static const std::map<cudnnDataType_t, FloatFormat> kFormats{{CUDNN_DATA_FLOAT, FloatFormat::kF32},
                                                               {CUDNN_DATA_HALF, FloatFormat::kF16},
                                                               {CUDNN_DATA_BFLOAT16, FloatFormat::kBF16}};
  const FloatFormat format = kFormats.at(tensor.Values<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE).at(0));
  const auto ids = pack.Values<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto slot =
      std::ranges::find(ids, tensor.Values<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID).at(0)) - ids.begin();
  void* data = pack.Values<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(slot);
  CHECK_EQ(reinterpret_cast<intptr_t>(data) % tensor.Values<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT).at(0),
           0);
  return {tensor.Values<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS),
          tensor.Values<int64_t>(CUDNN_ATTR_TENSOR_STRIDES),
          {data, format}};
}

Convolution ConvolutionOf(const Record& plan, const Record& pack) {
  const Record& operation = plan.Child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                .heuristics->Child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
                                .Child(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  const OperationNames names = NamesOf(operation.type);
  const Record& geometry = operation.Child(names.convolution);
  CHECK_EQ(geometry.Values<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE).at(0), CUDNN_DATA_FLOAT);
  Convolution convolution{
      .result = names.result,
      .strides = geometry.Values<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
      .dilations = geometry.Values<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS),
      .pre_paddings = geometry.Values<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
      .flips_filter = geometry.Values<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE).at(0) ==
                      CUDNN_CONVOLUTION,
      .alpha = operation.Values<float>(names.alpha).at(0),
      .beta = operation.Values<float>(names.beta).at(0)};
  for (size_t role = 0; role < names.tensors.size(); ++role) {
    convolution.tensors[role] = TensorOf(operation.Child(names.tensors[role]), pack);
  }
  return convolution;
}

// Fills `values`, and returns how many there are.
int64_t Ask(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
            cudnnBackendAttributeType_t type, int64_t most, void* values) {
  int64_t count = 0;
  CHECK_EQ(__real_cudnnBackendGetAttribute(descriptor, name, type, most, &count, values),
           CUDNN_STATUS_SUCCESS);
  return count;
}

bool HasNote(cudnnBackendDescriptor_t configuration, cudnnBackendNumericalNote_t note) {
  cudnnBackendDescriptor_t engine = nullptr;
  CHECK_EQ(__real_cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine),
           CUDNN_STATUS_SUCCESS);
  Ask(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
      static_cast<void*>(&engine));
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(Ask(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::ssize(notes),
                   notes.data()));
  __real_cudnnBackendDestroyDescriptor(engine);
  return std::ranges::count(notes, note) > 0;
}

void Execute(const cudnnContext& handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
  const Call machine;
  machine->ExpectGpu(handle.gpu, "cudnnBackendExecute");
  machine->Load(handle.gpu, plan, "a cuDNN plan");
  ++machine->counts().convolutions;
  // The loops below would hide both.
  void* configuration = records.at(plan).Values<void*>(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).at(0);
  if (HasNote(configuration, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) ||
      HasNote(configuration, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)) {
    machine->Report(FaultKind::kMisuse, "a convolution's engine rounds its sums or is not deterministic");
  }
  Convolution convolution = ConvolutionOf(records.at(plan), records.at(pack));
  if (HasNote(configuration, CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) {
    ++machine->counts().tensor_core_products;
    for (StridedTensor& tensor : convolution.tensors) tensor.elements.tf32 = true;
  }
  void* workspace = records.at(pack).Values<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE).at(0);
  int64_t workspace_bytes = 0;
  Ask(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace_bytes);

  Work work{.name = "a cuDNN convolution", .accesses = {{workspace, workspace_bytes, true}}};
  for (size_t role = 0; role < convolution.tensors.size(); ++role) {
    const StridedTensor& tensor = convolution.tensors[role];
    work.accesses.push_back(
        {tensor.elements.data, tensor.extent() * tensor.elements.width(), role == convolution.result});
  }
  work.compute = IfArithmetic(*machine, [=] {
    if (workspace_bytes > 0) std::memset(workspace, 0xFF, workspace_bytes);
    convolution.Compute();
  });
  machine->Submit(TimelineOf(handle.stream), std::move(work));
}

}  // namespace

extern "C" {

// cuDNN asks the real cuBLASLt for handles, which leaks when it finds no GPU.
const char* __lsan_default_suppressions() { return "leak:libcublasLt.so\n"; }

cudnnStatus_t __wrap_cudnnCreate(cudnnHandle_t* handle) {
  const Call machine;
  *handle = new cudnnContext{machine->CurrentGpu("cudnnCreate")};
  machine->Stall((*handle)->gpu, "cudnnCreate");
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                                  cudnnBackendDescriptor_t* descriptor) {
  const Call machine;
  const cudnnStatus_t status = __real_cudnnBackendCreateDescriptor(type, descriptor);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  records[*descriptor] = {type};
  if (type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
    return UseH100(*descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
  return status;
}

cudnnStatus_t __wrap_cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  const Call machine;
  machine->Unload(descriptor);
  records.erase(descriptor);
  return __real_cudnnBackendDestroyDescriptor(descriptor);
}

cudnnStatus_t __wrap_cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                              cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t count,
                                              const void* values) {
  const Call machine;
  records.at(descriptor).attributes[name].assign(static_cast<const char*>(values), count * SizeOf(type));
  if (type != CUDNN_TYPE_HANDLE)
    return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
  machine->ExpectGpu((*static_cast<const cudnnHandle_t*>(values))->gpu, "planning a convolution");
  return name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE ? UseH100(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP)
                                                  : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                              cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t most, int64_t* count,
                                              void* values) {
  const Call machine;
  for (int64_t i = 0; name == CUDNN_ATTR_ENGINEHEUR_RESULTS && i < most; ++i) {
    records.at(static_cast<void**>(values)[i]).heuristics = &records.at(descriptor);
  }
  return __real_cudnnBackendGetAttribute(descriptor, name, type, most, count, values);
}

cudnnStatus_t __wrap_cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                         cudnnBackendDescriptor_t pack) {
  Execute(*handle, plan, pack);
  return CUDNN_STATUS_SUCCESS;
}
}

}  // namespace sluice::gpu_sim

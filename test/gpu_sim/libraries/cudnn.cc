// Wraps the real cuDNN, which checks the descriptors, suggests engines and builds plans for an H100 that it
// knows only by its properties. Execution is simulated, from our copy of what each descriptor was given.
#include <cudnn_graph.h>
#include <glog/logging.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "test/gpu_sim/libraries/cudnn_program.h"
#include "test/gpu_sim/libraries/library_work.h"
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

// As cuDNN 9.19 exports them for an H100 SXM.
constexpr std::string_view kH100 = R"({
  "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000,
  "cudaDeviceId": 0, "pciDeviceId": 6, "isTccDriver": 0, "supportCoopLaunch": 1,
  "multiProcessorCount": 132, "smClockRateKHz": 1980000, "warpSize": 32,
  "maxCtasPerSM": 32, "maxThreadsPerSM": 2048, "maxRegistersPerSM": 65536,
  "maxThreadsPerBlock": 1024, "regsPerBlock": 65536,
  "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
  "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
  "reservedSharedMemoryPerBlock": 1024,
  "totalGlobalMem": 85017493504, "memClockRateKHz": 2619000, "l2CacheSize": 52428800})";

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

auto& records = Record::All();
// By JSON. Plans that another process saved are refused, since their graphs are not known here.
auto& saved_plans = *new std::map<std::string, Record::Choice>;

size_t SizeOf(cudnnBackendAttributeType_t type) {
  const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR ||
                    type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return wide ? 8 : type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR ? 1 : 4;
}

// Fills `values`, and returns how many there are.
int64_t Ask(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
            cudnnBackendAttributeType_t type, int64_t most, void* values) {
  int64_t count = 0;
  CHECK_EQ(__real_cudnnBackendGetAttribute(descriptor, name, type, most, &count, values),
           CUDNN_STATUS_SUCCESS);
  return count;
}

std::vector<cudnnBackendNumericalNote_t> NotesOf(cudnnBackendDescriptor_t configuration) {
  cudnnBackendDescriptor_t engine = nullptr;
  CHECK_EQ(__real_cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine),
           CUDNN_STATUS_SUCCESS);
  Ask(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
      static_cast<void*>(&engine));
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(Ask(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::ssize(notes),
                   notes.data()));
  __real_cudnnBackendDestroyDescriptor(engine);
  return notes;
}

void Execute(const cudnnContext& handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
  const Call machine;
  machine->ExpectGpu(handle.gpu, "cudnnBackendExecute");
  machine->Load(handle.gpu, plan, "a cuDNN plan");
  const Record::Choice& choice = records.at(plan).choice;
  const auto has = [&](cudnnBackendNumericalNote_t note) {
    return std::ranges::count(choice.notes, note) > 0;
  };
  const bool sums = std::ranges::any_of(
      choice.graph->children.at(CUDNN_ATTR_OPERATIONGRAPH_OPS),
      [](const auto& operation) { return operation->type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR; });
  const bool tensor_cores = has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  CudnnProgram program = ProgramOf(*choice.graph, records.at(pack), tensor_cores);
  const bool one_product = program.products == 1;
  const bool epilogue = one_product && program.operations > 1;
  // The loops below would hide both. A product's sums are known to vary.
  if (has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) ||
      (has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) && !(epilogue && sums)))
    machine->Report(FaultKind::kMisuse, "a cuDNN engine rounds its sums or is not deterministic");
  if (epilogue && machine->options().botches_epilogues) program.compute = [] {};
  if (program.convolves) ++machine->counts().convolutions;
  if (!one_product) ++machine->counts().fused_attentions;
  void* workspace = records.at(pack).Value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  int64_t workspace_bytes = 0;
  Ask(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace_bytes);
  program.accesses.push_back({workspace, workspace_bytes, true});
  const auto compute = [=, run = program.compute] {
    if (workspace_bytes > 0) std::memset(workspace, 0xFF, workspace_bytes);
    run();
  };
  SubmitLibraryWork(
      *machine, handle.stream, {.name = "a cuDNN plan", .accesses = program.accesses, .compute = compute},
      {.place = choice.place, .tensor_cores = one_product && tensor_cores, .epilogue = epilogue});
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

cudnnStatus_t __wrap_cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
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
  Record& record = records.at(descriptor);
  record.attributes[name].assign(static_cast<const char*>(values), count * SizeOf(type));
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    record.children[name].clear();
    for (void* child : record.Values<void*>(name))
      record.children[name].push_back(std::make_shared<const Record>(records.at(child)));
  }
  if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    record.choice = record.Child(name).choice;
    record.choice.notes = NotesOf(record.Value<void*>(name));
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION) {
    if (!saved_plans.contains(record.attributes[name])) return CUDNN_STATUS_NOT_SUPPORTED;
    record.choice = saved_plans.at(record.attributes[name]);
  }
  if (type != CUDNN_TYPE_HANDLE)
    return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
  machine->ExpectGpu((*static_cast<const cudnnHandle_t*>(values))->gpu, "planning for cuDNN");
  return name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE ? UseH100(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP)
                                                  : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                              cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t most, int64_t* count,
                                              void* values) {
  const Call machine;
  for (int64_t i = 0; name == CUDNN_ATTR_ENGINEHEUR_RESULTS && i < most; ++i) {
    records.at(static_cast<void**>(values)[i]).choice = {
        records.at(descriptor).children.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).at(0), i};
  }
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS && machine->options().refuses_fusion &&
      records.at(descriptor)
              .Child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
              .Values<void*>(CUDNN_ATTR_OPERATIONGRAPH_OPS)
              .size() > 1) {
    *count = 0;
    return CUDNN_STATUS_SUCCESS;
  }
  const cudnnStatus_t status = __real_cudnnBackendGetAttribute(descriptor, name, type, most, count, values);
  if (name == CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION && status == CUDNN_STATUS_SUCCESS &&
      values != nullptr)
    saved_plans[std::string(static_cast<const char*>(values), *count)] = records.at(descriptor).choice;
  return status;
}

cudnnStatus_t __wrap_cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                         cudnnBackendDescriptor_t pack) {
  Execute(*handle, plan, pack);
  return CUDNN_STATUS_SUCCESS;
}
}

}  // namespace sluice::gpu_sim

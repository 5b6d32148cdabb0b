#include "test/gpu_sim/libraries/cudnn_program.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "kernels/shared/random.h"
#include "test/gpu_sim/libraries/convolution.h"

namespace sluice::gpu_sim {
namespace {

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

// By their unique ids.
using Tensors = std::map<int64_t, StridedTensor>;
using Step = std::function<void(const Tensors&)>;

// An axis of size 1 is broadcast.
double Read(const StridedTensor& tensor, Index index) {
  for (size_t axis = 0; axis < index.size(); ++axis)
    index[axis] = tensor.dimensions[axis] == 1 ? 0 : index[axis];
  return tensor.elements.Read(OffsetOf(tensor, index));
}

// Where `at` of `whole` lies in `fewer`, each of whose elements stands for neighbours there.
Index GroupOf(Index at, const StridedTensor& whole, const StridedTensor& fewer) {
  for (size_t axis = 0; axis < at.size(); ++axis)
    at[axis] = at[axis] * fewer.dimensions[axis] / whole.dimensions[axis];
  return at;
}

void Fill(const StridedTensor& tensor, const std::function<double(const Index&)>& value) {
  ForEachIndex(tensor.dimensions,
               [&](const Index& index) { tensor.elements.Write(OffsetOf(tensor, index), value(index)); });
}

double Apply(cudnnPointwiseMode_t mode, double x, double b, double t) {
  switch (mode) {
    case CUDNN_POINTWISE_ADD:
      return x + b;
    case CUDNN_POINTWISE_SUB:
      return x - b;
    case CUDNN_POINTWISE_MUL:
      return x * b;
    case CUDNN_POINTWISE_DIV:
      return x / b;
    case CUDNN_POINTWISE_EXP:
      return std::exp(x);
    case CUDNN_POINTWISE_LOG:
      return std::log(x);
    case CUDNN_POINTWISE_RELU_FWD:
      return x < 0 ? 0 : x;
    case CUDNN_POINTWISE_NEG:
      return -x;
    case CUDNN_POINTWISE_TANH_FWD:
      return std::tanh(x);
    case CUDNN_POINTWISE_ERF:
      return std::erf(x);
    case CUDNN_POINTWISE_SIGMOID_FWD:
      return 1 / (1 + std::exp(-x));
    case CUDNN_POINTWISE_CMP_LE:
      return x <= b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GE:
      return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GT:
      return x > b ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
      return t != 0 ? x : b;
    default:
      CHECK_EQ(mode, CUDNN_POINTWISE_IDENTITY);
      return x;
  }
}

class Translator {
 public:
  Translator(const Record& pack, bool tf32) : pack_(pack), tf32_(tf32) {}

  CudnnProgram Run(const Record& graph) && {
    std::vector<Step> steps;
    for (const auto& operation : graph.children.at(CUDNN_ATTR_OPERATIONGRAPH_OPS))
      steps.push_back(StepOf(*operation));  // NOLINT(performance-inefficient-vector-operation)
    program_.operations = std::ssize(steps);
    program_.compute = [steps, described = tensors_, own = own_] {
      Tensors tensors = described;
      std::vector<std::vector<float>> storage;
      storage.reserve(own.size());
      for (const auto& [id, value] : own)
        tensors.at(id).elements.data = storage.emplace_back(tensors.at(id).extent(), value).data();
      for (const Step& step : steps) step(tensors);
    };
    return std::move(program_);
  }

 private:
  void* AddressOf(const Record& tensor) const {
    const auto ids = pack_.Values<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    return pack_.Values<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
        .at(std::ranges::find(ids, tensor.Value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)) - ids.begin());
  }

  // For a tensor in the GPU's memory.
  void* Touch(const Record& tensor, int64_t bytes, bool writes) {
    void* data = AddressOf(tensor);
    CHECK_EQ(reinterpret_cast<intptr_t>(data) % tensor.Value<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT), 0);
    program_.accesses.push_back({data, bytes, writes});
    return data;
  }

  // Returns the tensor's id.
  int64_t Use(const Record& operation, cudnnBackendAttributeName_t name, bool writes = false) {
    const Record& record = operation.Child(name);
    const auto id = record.Value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
    const auto type = record.Value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
    const FloatFormat format = type == CUDNN_DATA_HALF       ? FloatFormat::kF16
                               : type == CUDNN_DATA_BFLOAT16 ? FloatFormat::kBF16
                                                             : FloatFormat::kF32;
    // A product of matrices has three axes.
    const auto of_four_axes = [&](cudnnBackendAttributeName_t attribute) {
      std::vector<int64_t> values = record.Values<int64_t>(attribute);
      values.insert(values.begin(), 4 - values.size(), 1);
      return values;
    };
    const auto sizes = of_four_axes(CUDNN_ATTR_TENSOR_DIMENSIONS);
    CHECK(writes || !record.Flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL) || tensors_.contains(id))
        << "read before it is made";
    StridedTensor& tensor =
        tensors_[id] = {sizes, of_four_axes(CUDNN_ATTR_TENSOR_STRIDES), {nullptr, format}};
    if (record.Flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) {
      // The front end gives some of these strides under which their elements overlap.
      tensor.strides = {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
      own_[id] = NAN;
    } else if (record.Flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE)) {
      CHECK_EQ(type, CUDNN_DATA_FLOAT);
      own_[id] = *static_cast<const float*>(AddressOf(record));
    } else {
      tensor.elements.data = Touch(record, tensor.extent() * tensor.elements.width(), writes);
    }
    return id;
  }

  Step StepOf(const Record& operation) {
    switch (operation.type) {
      case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
        return Pointwise(operation);
      case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
        return MatMul(operation);
      case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
        return Reduce(operation);
      case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
        return Reshape(operation);
      case CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR:
        return Draw(operation);
      default:
        return Convolve(operation);
    }
  }

  Step Pointwise(const Record& operation) {
    const Record& function = operation.Child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const auto mode = function.Value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    const int64_t x = Use(operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    const auto optional = [&](cudnnBackendAttributeName_t name) {
      return operation.attributes.contains(name) ? Use(operation, name) : x;
    };
    const int64_t b = optional(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
    const int64_t t = optional(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
    const int64_t y = Use(operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, /*writes=*/true);
    if (mode == CUDNN_POINTWISE_GEN_INDEX) {
      return [y, axis = function.Value<int64_t>(CUDNN_ATTR_POINTWISE_AXIS)](const Tensors& all) {
        Fill(all.at(y), [&](const Index& at) { return static_cast<double>(at[axis]); });
      };
    }
    return [=](const Tensors& all) {
      Fill(all.at(y), [&](const Index& at) {
        return Apply(mode, Read(all.at(x), at), Read(all.at(b), at), Read(all.at(t), at));
      });
    };
  }

  Step MatMul(const Record& operation) {
    ++program_.products;
    const int64_t a = Use(operation, CUDNN_ATTR_OPERATION_MATMUL_ADESC);
    const int64_t b = Use(operation, CUDNN_ATTR_OPERATION_MATMUL_BDESC);
    const int64_t c = Use(operation, CUDNN_ATTR_OPERATION_MATMUL_CDESC, /*writes=*/true);
    return [=](const Tensors& all) {
      const StridedTensor& left = all.at(a);
      const StridedTensor& right = all.at(b);
      const StridedTensor& result = all.at(c);
      Fill(result, [&](const Index& at) {
        const int64_t group = GroupOf(at, result, right)[1];
        double sum = 0;
        for (int64_t k = 0; k < left.dimensions[3]; ++k)
          sum += Read(left, {at[0], at[1], at[2], k}) * Read(right, {at[0], group, k, at[3]});
        return sum;
      });
    };
  }

  Step Reduce(const Record& operation) {
    const auto mode = operation.Child(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                          .Value<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR);
    const bool adds = mode == CUDNN_REDUCE_TENSOR_ADD;
    CHECK(adds || mode == CUDNN_REDUCE_TENSOR_MAX);
    const int64_t x = Use(operation, CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
    const int64_t y = Use(operation, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, /*writes=*/true);
    return [=](const Tensors& all) {
      const StridedTensor& whole = all.at(x);
      const StridedTensor& result = all.at(y);
      std::vector<double> values(result.extent(), adds ? 0 : -INFINITY);
      ForEachIndex(whole.dimensions, [&](const Index& at) {
        double& value = values[OffsetOf(result, GroupOf(at, whole, result))];
        value = adds ? value + Read(whole, at) : std::max(value, Read(whole, at));
      });
      Fill(result, [&](const Index& at) { return values[OffsetOf(result, at)]; });
    };
  }

  // Attention's all swap the last two axes.
  Step Reshape(const Record& operation) {
    for (const auto name : {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_ATTR_TENSOR_STRIDES}) {
      auto swapped = operation.Child(CUDNN_ATTR_OPERATION_RESHAPE_XDESC).Values<int64_t>(name);
      std::swap(swapped[2], swapped[3]);
      CHECK(swapped == operation.Child(CUDNN_ATTR_OPERATION_RESHAPE_YDESC).Values<int64_t>(name));
    }
    const int64_t x = Use(operation, CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
    const int64_t y = Use(operation, CUDNN_ATTR_OPERATION_RESHAPE_YDESC, /*writes=*/true);
    return [=](const Tensors& all) {
      Fill(all.at(y), [&](const Index& at) { return Read(all.at(x), {at[0], at[1], at[3], at[2]}); });
    };
  }

  // Not cuDNN's bits, but like them a function of the seed, the offset and the index in this tensor.
  Step Draw(const Record& operation) {
    const Record& law = operation.Child(CUDNN_ATTR_OPERATION_RNG_DESC);
    CHECK_EQ(law.Value<cudnnRngDistribution_t>(CUDNN_ATTR_RNG_DISTRIBUTION),
             CUDNN_RNG_DISTRIBUTION_BERNOULLI);
    const auto share = law.Value<double>(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY);
    const auto scalar = [&](cudnnBackendAttributeName_t name) {
      const Record& tensor = operation.Child(name);
      CHECK_EQ(tensor.Value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE), CUDNN_DATA_INT64);
      return static_cast<const uint64_t*>(Touch(tensor, sizeof(uint64_t), /*writes=*/false));
    };
    const uint64_t* seed = scalar(CUDNN_ATTR_OPERATION_RNG_SEED);
    const uint64_t* offset = scalar(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC);
    const int64_t y = Use(operation, CUDNN_ATTR_OPERATION_RNG_YDESC, /*writes=*/true);
    return [=](const Tensors& all) {
      Fill(all.at(y), [&](const Index& at) {
        return Philox(*seed, *offset + OffsetOf(all.at(y), at)).values[0] * 0x1p-32 < share ? 1.0 : 0.0;
      });
    };
  }

  Step Convolve(const Record& operation) {
    program_.convolves = true;
    ++program_.products;
    const OperationNames names = NamesOf(operation.type);
    const Record& geometry = operation.Child(names.convolution);
    CHECK_EQ(geometry.Values<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE).at(0), CUDNN_DATA_FLOAT);
    const Convolution described{
        .result = names.result,
        .strides = geometry.Values<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
        .dilations = geometry.Values<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS),
        .pre_paddings = geometry.Values<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
        .flips_filter = geometry.Values<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE).at(0) ==
                        CUDNN_CONVOLUTION,
        .alpha = operation.Values<float>(names.alpha).at(0),
        .beta = operation.Values<float>(names.beta).at(0)};
    std::array<int64_t, 3> ids{};
    for (size_t role = 0; role < ids.size(); ++role)
      ids[role] = Use(operation, names.tensors[role], role == names.result);
    return [described, ids, tf32 = tf32_](const Tensors& all) {
      Convolution convolution = described;
      for (size_t role = 0; role < ids.size(); ++role) {
        convolution.tensors[role] = all.at(ids[role]);
        convolution.tensors[role].elements.tf32 = tf32;
      }
      convolution.Compute();
    };
  }

  const Record& pack_;
  bool tf32_;
  CudnnProgram program_;
  Tensors tensors_;
  // The tensors that are not in the GPU's memory, with their first values.
  std::map<int64_t, float> own_;
};

}  // namespace

CudnnProgram ProgramOf(const Record& graph, const Record& pack, bool tf32) {
  return Translator(pack, tf32).Run(graph);
}

}  // namespace sluice::gpu_sim

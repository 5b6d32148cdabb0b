#include "test/kernels/run_case.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "absl/strings/str_format.h"
#include "core/base/half.h"
#include "core/base/status.h"

namespace sluice::test {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr uint8_t kPoison = 0xFF;  // NaN in every float type.
// Round each operand, so that a read beyond one shows in the result even if it is multiplied by zero.
constexpr int64_t kGuardBytes = 4096;

template <typename T>
struct ShortFloat {
  ShortFloat() = default;
  explicit ShortFloat(double value) : stored(Narrow<T>(static_cast<float>(value))) {}
  explicit operator double() const { return Widen(stored); }

  T stored;
};

// Calls `run` with a value of the C++ type that stores `dtype`.
template <typename Run>
void WithStorage(DType dtype, Run run) {
  switch (dtype) {
    case DType::kF32:
      return run(float{});
    case DType::kF64:
      return run(double{});
    case DType::kF16:
      return run(ShortFloat<Half>{});
    case DType::kBF16:
      return run(ShortFloat<BFloat>{});
    case DType::kI64:
      return run(int64_t{});
    case DType::kI32:
      return run(int32_t{});
    default:
      return run(uint8_t{});
  }
}

// Calls `visit` with each element's row-major index and its offset in bytes.
void ForEachElement(const TensorType& type, const std::function<void(size_t, int64_t)>& visit) {
  const std::vector<int64_t> strides = type.strides();
  size_t next = 0;
  ForEachIndex(type.shape, [&](const Shape& index) {
    visit(next++,
          SizeOf(type.dtype) * std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0}));
  });
}

Bytes Encode(const Array& array, const TensorType& type) {
  Bytes bytes(type.bytes());
  WithStorage(type.dtype, [&]<typename T>(T) {
    ForEachElement(type, [&](size_t i, int64_t offset) {
      const auto value = static_cast<T>(array.values[i]);
      std::memcpy(&bytes[offset], &value, sizeof value);
    });
  });
  return bytes;
}

Array Decode(const Bytes& bytes, const TensorType& type) {
  Array array(type.dtype, type.shape);
  WithStorage(type.dtype, [&]<typename T>(T value) {
    ForEachElement(type, [&](size_t i, int64_t offset) {
      std::memcpy(&value, &bytes[offset], sizeof value);
      array.values[i] = static_cast<double>(value);
    });
  });
  return array;
}

std::vector<Bytes> EncodeInputs(const OpCase& entry, const KernelSpec& spec) {
  std::vector<Bytes> inputs(spec.inputs.size());
  std::ranges::transform(entry.inputs, spec.inputs, inputs.begin(), Encode);
  return inputs;
}

Arrays DecodeOutputs(const std::vector<Bytes>& outputs, const KernelSpec& spec) {
  Arrays arrays;
  for (size_t i = 0; i < outputs.size(); ++i) arrays.push_back(Decode(outputs[i], spec.outputs[i]));
  return arrays;
}

class Runner {
 public:
  Runner(Device& device, Stream& stream, Kernel& kernel, const KernelSpec& spec,
         const std::vector<Bytes>& inputs)
      : device_(device), stream_(stream), kernel_(kernel), spec_(spec) {
    for (const Bytes& input : inputs) Place(input);
    for (const TensorType& output : spec.outputs) Place(Bytes(output.bytes(), kPoison));
    Place(Bytes(device.target().WorkspaceBytes(spec), kPoison));
  }

  absl::StatusOr<std::vector<Bytes>> Run(const std::vector<InPlace>& aliases) {
    std::vector<Range> inputs(buffers_.begin(), buffers_.begin() + std::ssize(spec_.inputs));
    std::vector<Range> outputs(buffers_.begin() + std::ssize(spec_.inputs), buffers_.end() - 1);
    for (const InPlace& alias : aliases) outputs[alias.output] = inputs[alias.input];
    ASSIGN_OR_RETURN(Bytes after, Launch(inputs, outputs));

    std::vector<Bytes> results;
    results.reserve(outputs.size());
    for (const Range& output : outputs)
      results.emplace_back(&after[output.begin], &after[output.begin + output.size]);
    outputs.push_back(buffers_.back());
    for (const Range& written : outputs)
      std::copy_n(&before_[written.begin], written.size, &after[written.begin]);
    const auto changed = std::ranges::mismatch(after, before_).in1;
    if (changed != after.end())
      return Failed("wrote outside its outputs and workspace, at byte ", changed - after.begin());
    return results;
  }

 private:
  void Place(const Bytes& content) {
    buffers_.push_back({std::ssize(before_), std::ssize(content)});
    before_.insert(before_.end(), content.begin(), content.end());
    before_.resize(RoundUp(std::ssize(before_), kBufferAlignment) + kGuardBytes, kPoison);
  }

  // The whole arena after the launch.
  absl::StatusOr<Bytes> Launch(const std::vector<Range>& inputs, const std::vector<Range>& outputs) {
    const int64_t size = std::ssize(before_);
    ASSIGN_OR_RETURN(const Memory host, device_.Allocate(size, MemoryKind::kHost));
    ASSIGN_OR_RETURN(const Memory arena, device_.Allocate(size, MemoryKind::kDevice));
    const auto addresses = [&](const std::vector<Range>& buffers) {
      std::vector<void*> result;
      result.reserve(buffers.size());
      for (const Range& buffer : buffers) result.push_back(static_cast<uint8_t*>(arena.get()) + buffer.begin);
      return result;
    };
    std::memcpy(host.get(), before_.data(), size);
    RETURN_IF_ERROR(stream_.Copy(arena.get(), host.get(), size));
    RETURN_IF_ERROR(
        kernel_.Launch(stream_, {addresses(inputs), addresses(outputs), addresses(buffers_).back()}));
    RETURN_IF_ERROR(stream_.Copy(host.get(), arena.get(), size));
    RETURN_IF_ERROR(stream_.Synchronize());
    const auto* bytes = static_cast<const uint8_t*>(host.get());
    return Bytes(bytes, bytes + size);
  }

  Device& device_;
  Stream& stream_;
  Kernel& kernel_;
  const KernelSpec& spec_;
  Bytes before_ = Bytes(kGuardBytes, kPoison);
  std::vector<Range> buffers_;  // Inputs, outputs and the workspace.
};

// No aliases, each legal one alone, and as many together as fit.
std::vector<std::vector<InPlace>> Aliasings(const OpDef& op, const KernelSpec& spec) {
  std::vector<std::vector<InPlace>> aliasings{{}};
  std::vector<InPlace> together;
  for (const InPlace& alias : op.in_place ? op.in_place(spec) : std::vector<InPlace>()) {
    aliasings.push_back({alias});
    const auto clashes = [&](const InPlace& other) {
      return other.input == alias.input || other.output == alias.output;
    };
    if (std::ranges::none_of(together, clashes)) together.push_back(alias);
  }
  if (together.size() > 1) aliasings.push_back(together);
  return aliasings;
}

double RootMeanSquare(const Array& array) {
  double squares = 0;
  for (const double value : array.values) squares += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squares / static_cast<double>(array.values.size()));
}

}  // namespace

absl::StatusOr<KernelSpec> SpecOf(const OpCase& entry, const Target& target) {
  KernelSpec spec{.op = entry.op, .attrs = entry.attrs};
  for (const Array& input : entry.inputs) spec.inputs.push_back({input.dtype, input.shape});
  ASSIGN_OR_RETURN(spec.outputs, entry.op->infer(spec));
  for (size_t i = 0; i < entry.layouts.size(); ++i) spec.inputs[i].layout = entry.layouts[i];
  if (entry.op->layouts != nullptr) entry.op->layouts(spec, target);
  for (TensorType& output : spec.outputs) output.layout = entry.output_layout.value_or(output.layout);
  return spec;
}

absl::Status Compare(const Arrays& actual, const Arrays& expected, double tolerance) {
  if (actual.size() != expected.size()) return Failed(actual.size(), " outputs, not ", expected.size());
  for (size_t k = 0; k < actual.size(); ++k) {
    const TensorType type{actual[k].dtype, actual[k].shape};
    const TensorType wanted{expected[k].dtype, expected[k].shape};
    if (type != wanted) return Failed("output ", k, " is ", ToString(type), ", not ", ToString(wanted));
    const double scale = RootMeanSquare(expected[k]);
    for (size_t i = 0; i < actual[k].values.size(); ++i) {
      const double got = actual[k].values[i];
      const double want = expected[k].values[i];
      if (got == want || (std::isnan(got) && std::isnan(want))) continue;
      const double slack = IsFloat(type.dtype) ? tolerance * (std::abs(want) + scale) : 0;
      const auto within = [&](DType dtype) {
        return RoundTo(dtype, want - slack) <= got && got <= RoundTo(dtype, want + slack);
      };
      // A kernel's result has been rounded to its type, and a reference's has not.
      if (std::isfinite(want) && (within(type.dtype) || within(DType::kF64))) continue;
      return Failed(absl::StrFormat("element %d of output %d, %s, is %.12g, not %.12g", i, k, ToString(type),
                                    got, want));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Arrays> OutputsOf(Device& device, Stream& stream, const OpCase& entry) {
  ASSIGN_OR_RETURN(const KernelSpec spec, SpecOf(entry, device.target()));
  ASSIGN_OR_RETURN(const std::unique_ptr<Kernel> kernel, device.Prepare(spec, stream));
  ASSIGN_OR_RETURN(const auto outputs,
                   Runner(device, stream, *kernel, spec, EncodeInputs(entry, spec)).Run({}));
  return DecodeOutputs(outputs, spec);
}

absl::Status RunCase(Device& device, const OpCase& entry, const Arrays& expected, Stream* stream) {
  ASSIGN_OR_RETURN(const KernelSpec spec, SpecOf(entry, device.target()));
  const auto check = [&](const std::vector<Bytes>& outputs) {
    return Compare(DecodeOutputs(outputs, spec), expected, entry.tolerance);
  };
  const std::vector<Bytes> inputs = EncodeInputs(entry, spec);
  if (entry.op->kind != OpKind::kKernel) return check(inputs);
  // The runtime launches nothing that would write nothing.
  if (std::ranges::all_of(spec.outputs, [](const TensorType& type) { return type.size() == 0; })) {
    return check(std::vector<Bytes>(spec.outputs.size()));
  }

  RETURN_IF_ERROR(device.AttachThread());
  std::unique_ptr<Stream> own;
  if (stream == nullptr) {
    ASSIGN_OR_RETURN(own, device.CreateStream());
    stream = own.get();
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Kernel> kernel, device.Prepare(spec, *stream));
  Runner runner(device, *stream, *kernel, spec, inputs);
  const std::string context = absl::StrCat(ToString(spec), " on ", device.Describe());
  const absl::StatusOr<std::vector<Bytes>> first = runner.Run({});
  RETURN_IF_ERROR(Annotate(context, first.ok() ? check(*first) : first.status()));
  for (const std::vector<InPlace>& aliases : Aliasings(*entry.op, spec)) {
    std::string how = context;
    for (const InPlace& alias : aliases)
      absl::StrAppend(&how, ", output ", alias.output, " over input ", alias.input);
    const absl::StatusOr<std::vector<Bytes>> again = runner.Run(aliases);
    RETURN_IF_ERROR(Annotate(how, again.status()));
    if (entry.varies)
      RETURN_IF_ERROR(Annotate(how, check(*again)));
    else if (*again != *first)
      return Failed(how, ": differs from the first launch");
  }
  return absl::OkStatus();
}

}  // namespace sluice::test

#include "kernels/cpu/gemm/onednn.h"

#include <omp.h>

#include <array>
#include <oneapi/dnnl/dnnl.hpp>

#include "core/base/status.h"
#include "kernels/shared/grouped_products.h"

namespace sluice::cpu {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

const dnnl::engine& Engine() {
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

// Runs oneDNN calls, which throw, and which plan for the calling thread's OpenMP team.
absl::Status Guarded(int threads, absl::FunctionRef<void()> calls) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(threads);
  absl::Status status;
  try {
    calls();
  } catch (const dnnl::error& error) {
    status = Failed("oneDNN: ", error.what());
  }
  omp_set_num_threads(before);
  return status;
}

dnnl::primitive_attr UserScratchpad() {
  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attr;
}

dnnl::memory::data_type TypeOf(const TensorType& type) {
  using enum dnnl::memory::data_type;
  return type.dtype == DType::kF16 ? f16 : type.dtype == DType::kBF16 ? bf16 : f32;
}

// Whether oneDNN took the product, and not with its reference loops, which widening beats many times over.
bool IsFast(const absl::Status& planned, const dnnl::primitive_desc& desc) {
  return planned.ok() && !std::string_view(desc.impl_info_str()).starts_with("ref");
}

Desc WeightDesc(const KernelSpec& spec, const ConvShape& s, ConvPass pass, Tag tag) {
  return {{s.groups, s.out_channels / s.groups, s.input.channels / s.groups, s.input.y.taps, s.input.x.taps},
          TypeOf(pass == ConvPass::kGradWeight ? spec.outputs[0] : spec.inputs[0]),
          tag};
}

dnnl::primitive_desc Describe(const KernelSpec& spec, const ConvShape& s, ConvPass pass) {
  const auto image = [&](const dnnl::memory::dims& dims, bool is_result) {
    return Desc(dims, TypeOf(is_result ? spec.outputs[0] : spec.inputs[0]), Tag::nhwc);
  };
  const dnnl::memory::dims x_dims{s.batch, s.input.channels, s.input.y.pixels, s.input.x.pixels};
  const Desc x = image(x_dims, false);
  const Desc y =
      image({s.batch, s.out_channels, s.input.y.points, s.input.x.points}, pass == ConvPass::kForward);
  const Desc w = WeightDesc(spec, s, ConvPass::kForward, Tag::any);
  const dnnl::memory::dims strides{s.input.y.step, s.input.x.step};
  const dnnl::memory::dims gaps{s.input.y.tap_step - 1, s.input.x.tap_step - 1};
  const dnnl::memory::dims pads{-s.input.y.origin, -s.input.x.origin};
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  dnnl::convolution_forward::primitive_desc forward(Engine(), dnnl::prop_kind::forward_training, kDirect, x,
                                                    w, y, strides, gaps, pads, pads, UserScratchpad());
  if (pass == ConvPass::kForward) return forward;
  if (pass == ConvPass::kGradInput) {
    return dnnl::convolution_backward_data::primitive_desc(
        Engine(), kDirect, image(x_dims, true), w, y, strides, gaps, pads, pads, forward, UserScratchpad());
  }
  const Desc dw = WeightDesc(spec, s, pass, Tag::any);
  return dnnl::convolution_backward_weights::primitive_desc(Engine(), kDirect, x, dw, y, strides, gaps, pads,
                                                            pads, forward, UserScratchpad());
}

// For each pass, oneDNN's names for the op's two inputs and its output.
constexpr std::array<int, 3> kOperands[] = {{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST},
                                            {DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_SRC},
                                            {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS}};

// A primitive with its memory objects, which get their addresses at each launch.
class Call {
 public:
  Call() = default;
  Call(const dnnl::primitive_desc_base& desc, std::vector<int> names) : primitive_(desc.get()) {
    names.push_back(DNNL_ARG_SCRATCHPAD);
    for (const int name : names) {
      memories_.emplace_back(desc.query_md(dnnl::query::exec_arg_md, name), Engine(), nullptr);
      args_.push_back({name, memories_.back().get()});
    }
  }

  // The addresses of the named operands, then of the scratchpad.
  void Run(const dnnl::stream& stream, std::initializer_list<void*> addresses) const {
    auto memory = memories_.begin();
    for (void* address : addresses) (memory++)->set_data_handle(address);
    dnnl::error::wrap_c_api(
        dnnl_primitive_execute(primitive_.get(), stream.get(), static_cast<int>(args_.size()), args_.data()),
        "could not run a primitive");
  }

 private:
  dnnl::primitive primitive_;
  std::vector<dnnl::memory> memories_;
  std::vector<dnnl_exec_arg_t> args_;
};

// oneDNN chooses the weights' layout, so they are reordered through the workspace.
class OneDnnConv final : public CpuKernel {
 public:
  OneDnnConv(const KernelSpec& spec, const ConvShape& shape, ConvPass pass, const Context& context)
      : CpuKernel(context), pass_(pass) {
    planned_ = Guarded(context.threads, [&] {
      conv_desc_ = Describe(spec, shape, pass);
      const bool gradient = pass == ConvPass::kGradWeight;
      const Desc plain = WeightDesc(spec, shape, pass, Tag::hwigo);
      const Desc blocked = gradient ? conv_desc_.diff_weights_desc(0) : conv_desc_.weights_desc(0);
      reorder_desc_ = {Engine(), gradient ? blocked : plain, Engine(), gradient ? plain : blocked,
                       UserScratchpad()};
      weights_ = Reserve<std::byte>(static_cast<int64_t>(blocked.get_size()));
      scratchpad_ = Reserve<std::byte>(static_cast<int64_t>(
          std::max(conv_desc_.scratchpad_desc().get_size(), reorder_desc_.scratchpad_desc().get_size())));
    });
  }

  bool fast() const { return IsFast(planned_, conv_desc_); }

  absl::Status Prepare() override {
    RETURN_IF_ERROR(planned_);
    return Guarded(context().threads, [&] {
      const std::array<int, 3>& names = kOperands[static_cast<size_t>(pass_)];
      stream_ = dnnl::stream(Engine());
      conv_ = Call(conv_desc_, {names.begin(), names.end()});
      reorder_ = Call(reorder_desc_, {DNNL_ARG_FROM, DNNL_ARG_TO});
    });
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    return Guarded(context().threads, [&] {
      void* weights = weights_.In(args);
      void* scratchpad = scratchpad_.In(args);
      if (pass_ == ConvPass::kGradWeight) {
        conv_.Run(stream_, {args.inputs[0], args.inputs[1], weights, scratchpad});
        reorder_.Run(stream_, {weights, args.outputs[0], scratchpad});
      } else {
        reorder_.Run(stream_, {args.inputs[1], weights, scratchpad});
        conv_.Run(stream_, {args.inputs[0], weights, args.outputs[0], scratchpad});
      }
    });
  }

 private:
  ConvPass pass_;
  absl::Status planned_;
  dnnl::primitive_desc conv_desc_;
  dnnl::reorder::primitive_desc reorder_desc_;
  Scratch<std::byte> weights_;
  Scratch<std::byte> scratchpad_;
  dnnl::stream stream_;
  Call conv_;
  Call reorder_;
};

Desc MatricesDesc(const DenseMatrix& matrix, int64_t count, const TensorType& type) {
  return {{count, matrix.rows, matrix.columns}, TypeOf(type), matrix.by_columns ? Tag::acb : Tag::abc};
}

class OneDnnMatMul final : public CpuKernel {
 public:
  OneDnnMatMul(const KernelSpec& spec, const Context& context, bool adds) : CpuKernel(context) {
    const ProductSeries series = ProductsOf(spec).series[0];
    planned_ = Guarded(context.threads, [&] {
      dnnl::post_ops sum;
      if (adds) sum.append_sum();
      dnnl::primitive_attr attr = UserScratchpad();
      attr.set_post_ops(sum);
      desc_ =
          dnnl::matmul::primitive_desc(Engine(), MatricesDesc(series.a, series.count, spec.inputs[0]),
                                       MatricesDesc(series.b, series.count, spec.inputs[1]),
                                       MatricesDesc(series.result(), series.count, spec.outputs[0]), attr);
      Reserve<std::byte>(static_cast<int64_t>(desc_.scratchpad_desc().get_size()));
    });
  }

  bool fast() const { return IsFast(planned_, desc_); }

  absl::Status Prepare() override {
    return Guarded(context().threads, [&] {
      stream_ = dnnl::stream(Engine());
      call_ = Call(desc_, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
    });
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    return Guarded(context().threads, [&] {
      call_.Run(stream_, {args.inputs[0], args.inputs[1], args.outputs[0], args.workspace});
    });
  }

 private:
  absl::Status planned_;
  dnnl::primitive_desc desc_;
  dnnl::stream stream_;
  Call call_;
};

}  // namespace

int ProductSpeedup(DType dtype, const Context& context) {
  // With fewer lanes, the CPU lacks AVX-512 or SLUICE_CPU_ISA rules it out.
  if (dtype == DType::kF32 || context.code->lanes < 16) return 1;
  const auto has = [isa = static_cast<unsigned>(dnnl::get_effective_cpu_isa())](dnnl::cpu_isa wanted) {
    return (isa & static_cast<unsigned>(wanted)) == static_cast<unsigned>(wanted);
  };
  using enum dnnl::cpu_isa;
  if (has(dtype == DType::kF16 ? avx512_core_amx_fp16 : avx512_core_amx)) return 6;
  // AVX-512's f16 instructions sum in f16, so oneDNN widens instead.
  return dtype == DType::kBF16 && has(avx512_core_bf16) ? 2 : 1;
}

std::unique_ptr<CpuKernel> MakeOneDnnConv(const KernelSpec& spec, const ConvShape& shape, ConvPass pass,
                                          const Context& context) {
  const bool wide = spec.inputs[0].dtype == DType::kF32;
  // oneDNN's 16-bit kernel for one channel takes pixels in pairs from the image itself, and so reads past a
  // row that is narrower than the stride. It multiplies those bytes by zero, which leaves a NaN.
  if (!wide && pass == ConvPass::kGradWeight &&
      (shape.input.channels == 1 || shape.input.x.pixels < shape.input.x.step))
    return nullptr;
  auto kernel = std::make_unique<OneDnnConv>(spec, shape, pass, context);
  return wide || kernel->fast() ? std::move(kernel) : nullptr;
}

std::unique_ptr<CpuKernel> MakeOneDnnMatMul(const KernelSpec& spec, const Context& context, bool adds) {
  auto kernel = std::make_unique<OneDnnMatMul>(spec, context, adds);
  return kernel->fast() ? std::move(kernel) : nullptr;
}

}  // namespace sluice::cpu

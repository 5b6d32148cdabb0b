// Gather, scatter and cumsum: each sees its tensors as [outer,size,inner].
#include "kernels/shared/indexing.h"

#include <array>
#include <bit>
#include <cstring>

#include "core/ops/ops.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {
namespace {

// Gives each thread whole rows of a matrix or, if there are too few to share evenly, some columns of each.
void ShareMatrix(const Context& context, int64_t rows, int64_t columns, int64_t work,
                 absl::FunctionRef<void(Range rows, Range columns)> run) {
  const int parts = context.PartsFor(work);
  context.Parallel(parts, [&](int part) {
    if (rows >= 8 * parts || columns < rows * kCacheLine) {
      run(ShareOf(rows, parts, part), {0, columns});
    } else {
      run({0, rows}, ShareOf(columns, parts, part));
    }
  });
}

// Calls visit(outer, places) for the `rows` of an [outer,size] list.
template <typename Visit>
void ForEachOuter(Range rows, int64_t size, Visit visit) {
  if (rows.size == 0) return;
  int64_t first = rows.begin % size;
  for (int64_t outer = rows.begin / size, left = rows.size; left > 0; ++outer, first = 0) {
    const int64_t count = std::min(size - first, left);
    visit(outer, Range{first, count});
    left -= count;
  }
}

class GatherKernel final : public CpuKernel {
 public:
  GatherKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        x_(SplitAtAxis(spec, spec.inputs[0])),
        held_(PlacesOf(spec, spec.inputs[0])),
        slice_bytes_(x_.inner * SizeOf(spec.inputs[0].dtype)),
        count_(spec.inputs[1].size()) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int64_t slices = x_.outer * count_;
    ShareMatrix(context(), slices, slice_bytes_, slices * x_.inner, [&](Range rows, Range bytes) {
      // A copy of a known size is one instruction, which matters along the innermost axis.
      switch (bytes.size) {
        case 1:
          return Copy<1>(args, rows, bytes);
        case 2:
          return Copy<2>(args, rows, bytes);
        case 4:
          return Copy<4>(args, rows, bytes);
        case 8:
          return Copy<8>(args, rows, bytes);
        default:
          return Copy<0>(args, rows, bytes);
      }
    });
    return absl::OkStatus();
  }

 private:
  template <int64_t kKnownBytes>
  void Copy(const KernelArgs& args, Range rows, Range bytes) const {
    ForEachOuter(rows, count_, [&](int64_t outer, Range listed) {
      // Copied, since bytes that are written could be anything's, and all would be read again.
      const int64_t length = kKnownBytes > 0 ? kKnownBytes : bytes.size;
      const int64_t pitch = slice_bytes_;
      const HeldPlaces held = held_;
      const int64_t* indices = Input<int64_t>(args, 1) + listed.begin;
      const std::byte* x = Input<std::byte>(args, 0) + outer * held.size * pitch + bytes.begin;
      std::byte* y = Output<std::byte>(args) + (outer * count_ + listed.begin) * pitch + bytes.begin;
      for (int64_t i = 0; i < listed.size; ++i, y += pitch) {
        if (const int64_t place = ResolveIndex(indices[i], held); place >= 0) {
          std::memcpy(y, x + place * pitch, length);
        } else {
          std::memset(y, 0, length);
        }
      }
    });
  }

  AroundAxis x_;
  HeldPlaces held_;
  int64_t slice_bytes_;
  int64_t count_;
};

// Threads divide the output. Each goes through all indices in order, and applies those that fall in its part.
template <typename T>
class ScatterKernel final : public CpuKernel {
 public:
  ScatterKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        y_(SplitAtAxis(spec, spec.outputs[0])),
        held_(PlacesOf(spec, spec.outputs[0])),
        count_(spec.inputs.end()[-2].size()),
        update_(UpdateOf(spec)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int64_t work = y_.outer * (y_.size + count_) * y_.inner;
    ShareMatrix(context(), y_.outer * y_.size, y_.inner, work, [&](Range rows, Range columns) {
      ForEachOuter(rows, y_.size, [&](int64_t outer, Range places) {
        Start(args, outer * y_.size + places.begin, places.size, columns);
        switch (update_) {
          case Update::kAssign:
            return Apply<Update::kAssign>(args, outer, places, columns);
          case Update::kAdd:
            return Apply<Update::kAdd>(args, outer, places, columns);
          case Update::kMul:
            return Apply<Update::kMul>(args, outer, places, columns);
          case Update::kMax:
            return Apply<Update::kMax>(args, outer, places, columns);
          case Update::kMin:
            return Apply<Update::kMin>(args, outer, places, columns);
        }
      });
    });
    return absl::OkStatus();
  }

 private:
  // Gives these rows of the output the values of x, or zeros if there is no x.
  void Start(const KernelArgs& args, int64_t first, int64_t rows, Range columns) const {
    const T* x = args.inputs.size() == 3 ? Input<T>(args, 0) : nullptr;
    T* y = Output<T>(args);
    const int64_t together = columns.size == y_.inner ? rows : 1;
    for (int64_t row = first; x != y && row < first + rows; row += together) {
      const int64_t at = row * y_.inner + columns.begin;
      if (x != nullptr) {
        std::copy_n(x + at, together * columns.size, y + at);
      } else {
        std::fill_n(y + at, together * columns.size, T{0});
      }
    }
  }

  template <Update kUpdate>
  void Apply(const KernelArgs& args, int64_t outer, Range places, Range columns) const {
    const auto* indices = Input<int64_t>(args, args.inputs.size() - 2);
    const T* updates = Input<T>(args, args.inputs.size() - 1) + outer * count_ * y_.inner + columns.begin;
    T* y = Output<T>(args) + outer * y_.size * y_.inner + columns.begin;
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t place = ResolveIndex(indices[i], held_);
      if (place < places.begin || place >= places.begin + places.size) continue;
      T* to = y + place * y_.inner;
      const T* from = updates + i * y_.inner;
#pragma omp simd
      for (int64_t j = 0; j < columns.size; ++j) to[j] = Updated(kUpdate, to[j], from[j]);
    }
  }

  AroundAxis y_;
  HeldPlaces held_;
  int64_t count_;
  Update update_;
};

// From the end, with a hash table of the positions that it has met. Its time owes nothing to the places.
class LastEqualKernel final : public CpuKernel {
 public:
  LastEqualKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        places_(spec.attrs.As<ops::PlacesAttrs>().places),
        count_(spec.inputs[0].size()),
        bits_(std::bit_width(static_cast<uint64_t>(count_)) + 1),
        table_(Reserve<int64_t>(int64_t{1} << bits_)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const auto place_at = [&](int64_t i) {
      return ResolveIndex(Input<int64_t>(args, 0)[i], {0, places_, places_});
    };
    const uint64_t slots = uint64_t{1} << bits_;
    int64_t* table = table_.In(args);
    std::fill_n(table, slots, count_);
    for (int64_t i = count_; i-- > 0;) {
      const int64_t place = place_at(i);
      uint64_t slot = static_cast<uint64_t>(place) * 0x9E3779B97F4A7C15U >> (64 - bits_);
      while (table[slot] != count_ && place_at(table[slot]) != place) slot = (slot + 1) % slots;
      if (place >= 0 && table[slot] == count_) table[slot] = i;
      Output<int64_t>(args)[i] = table[slot];
    }
    return absl::OkStatus();
  }

 private:
  int64_t places_;
  int64_t count_;
  int bits_;
  Scratch<int64_t> table_;
};

template <typename T>
class CumSumKernel final : public CpuKernel {
 public:
  CumSumKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        x_(SplitAtAxis(spec, spec.inputs[0])),
        reverse_(spec.attrs.As<ops::CumSumAttrs>().reverse) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    ShareMatrix(context(), x_.outer, x_.inner, x_.outer * x_.size * x_.inner, [&](Range rows, Range columns) {
      for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
        for (int64_t column = 0; column < columns.size; column += kChunk) {
          const int64_t at = row * x_.size * x_.inner + columns.begin + column;
          Scan(Input<T>(args, 0) + at, std::min(kChunk, columns.size - column), Output<T>(args) + at);
        }
      }
    });
    return absl::OkStatus();
  }

 private:
  using Total = TotalOf<T>;
  static constexpr int64_t kChunk = 512;

  void Scan(const T* x, int64_t columns, T* y) const {
    const int64_t first = reverse_ ? (x_.size - 1) * x_.inner : 0;
    const int64_t step = reverse_ ? -x_.inner : x_.inner;
    if (columns == 1) {
      Total total = 0;
      for (int64_t i = 0, at = first; i < x_.size; ++i, at += step) y[at] = static_cast<T>(total += x[at]);
      return;
    }
    std::array<Total, kChunk> totals;
    std::fill_n(totals.begin(), columns, 0);
    for (int64_t i = 0, at = first; i < x_.size; ++i, at += step) {
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) y[at + j] = static_cast<T>(totals[j] += x[at + j]);
    }
  }

  AroundAxis x_;
  bool reverse_;
};

template <template <typename> class Typed>
std::unique_ptr<CpuKernel> MakeForType(const KernelSpec& spec, const Context& context) {
  if (spec.outputs[0].dtype == DType::kF32) return std::make_unique<Typed<float>>(spec, context);
  return std::make_unique<Typed<int64_t>>(spec, context);
}

const KernelEntry kGatherEntry(ops::kGather, Make<GatherKernel>);
const KernelEntry kScatterEntry(ops::kScatter, MakeForType<ScatterKernel>);
const KernelEntry kLastEqualEntry(ops::kLastEqual, Make<LastEqualKernel>);
const KernelEntry kCumSumEntry(ops::kCumSum, MakeForType<CumSumKernel>);

}  // namespace

}  // namespace sluice::cpu

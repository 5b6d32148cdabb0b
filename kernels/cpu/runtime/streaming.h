// Kernels that can be links of a chain (core/ops/chain.h). Positions count the elements that they stream.
#pragma once

#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// So few that what each link has begun to fetch arrives while the others compute.
inline constexpr int64_t kPieceElements = 1024;

// Each thread is given its pieces in order.
class StreamingKernel : public CpuKernel {
 public:
  absl::Status Launch(Stream& stream, const KernelArgs& args) override;

  int64_t size() const { return size_; }
  int parts() const { return parts_; }
  // Pieces begin at its multiples.
  virtual int64_t unit() const { return 1; }

  // Begin and End run on one thread, before and after all else. Neither touches a streamed operand.
  virtual void Begin(const KernelArgs& /*args*/) const {}
  virtual void BeginPart(const KernelArgs& /*args*/, int /*part*/) const {}
  virtual void Run(const KernelArgs& args, int part, Range piece) const = 0;
  virtual void End(const KernelArgs& /*args*/) const {}

 protected:
  StreamingKernel(int64_t size, const Context& context)
      : CpuKernel(context), size_(size), parts_(context.PartsFor(size)) {}

 private:
  int64_t size_;
  int parts_;
};

// A product that can hand on its result's rows as it finishes them.
class Leader {
 public:
  using Follow = absl::FunctionRef<void(int part, Range piece)>;

  // Gathers the rows that one thread finishes, in order, into pieces.
  class Progress {
   public:
    // `follow` may be null.
    Progress(const Follow* follow, int part, Range rows, int64_t width)
        : follow_(follow), part_(part), width_(width), next_(rows.begin), end_(rows.begin + rows.size) {}

    void Reach(int64_t row) {
      if (follow_ == nullptr || ((row - next_) * width_ < kPieceElements && row < end_)) return;
      (*follow_)(part_, {next_ * width_, (row - next_) * width_});
      next_ = row;
    }

   private:
    const Follow* follow_;
    int part_;
    int64_t width_;
    int64_t next_;
    int64_t end_;
  };

  virtual ~Leader() = default;

  // Whether each of its threads, of which there may be `parts`, finishes whole rows that are multiples of
  // `unit`.
  virtual bool Leads(int parts, int64_t unit) const = 0;
  virtual void Lead(const KernelArgs& args, const Follow* follow) const = 0;
};

}  // namespace sluice::cpu

// What the two attention kernels share: reading and writing heads, and finding the keys that queries see.
#pragma once

#include "core/ops/attention.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/vector/attention_loops.h"

namespace sluice::cpu {

// What up to a block of one sample's queries see.
class Sight {
 public:
  Sight(const AttentionGeometry& geometry, const AttentionMasks& masks, int64_t sample, Range queries);

  // The numbers of the blocks of keys in which they may see some.
  Reach blocks() const;
  // One of those, less the keys at its ends that none of them sees. Its mask lasts until the next call.
  ScoreBlock Look(int64_t block);

 private:
  // These give a bit for each query.
  uint64_t InReachOf(int64_t key) const;
  uint64_t InSegmentOf(int64_t key);

  const AttentionGeometry& geometry_;
  Reach queries_;
  int64_t first_position_;
  Reach keys_;
  const int64_t* query_segments_ = nullptr;
  const int64_t* key_segments_ = nullptr;
  // Keys come in runs of one id, so the last answer is kept.
  std::optional<int64_t> segment_;
  uint64_t in_segment_ = 0;
  uint64_t seen_by_[kAttentionBlock];
};

class AttentionBase : public CpuKernel {
 protected:
  AttentionBase(const KernelSpec& spec, const Context& context);

  const AttentionGeometry& geometry() const { return geometry_; }
  const AttentionLoops& loops() const { return *code().attention; }
  // Of the dense f32 rows below.
  int64_t pitch() const { return pitch_; }

  AttentionMasks MasksIn(const KernelArgs& args) const;
  const int64_t* StepIn(const KernelArgs& args) const { return Input<int64_t>(args, extras_.step); }

  // `head` counts the operand's own heads, over all samples.
  void Read(const KernelArgs& args, size_t input, int64_t head, Range rows, float* to) const;
  void Write(const KernelArgs& args, size_t output, int64_t head, Range rows, const float* from) const;
  // The rows where they are, if they are whole vectors of f32, and otherwise as read into `room`.
  FloatRows View(const KernelArgs& args, size_t input, int64_t head, Range rows, float* room) const;

 private:
  struct Heads {
    int64_t count = 0;  // Of each sample.
    HeadStrides strides;

    int64_t Offset(int64_t head, int64_t row) const {
      return strides.Offset(head / count, head % count, row);
    }
  };

  AttentionGeometry geometry_;
  ops::AttentionExtras extras_;
  DType dtype_;
  int64_t pitch_;
  std::vector<Heads> inputs_;
  std::vector<Heads> outputs_;
};

// For a spec that HasFewQueries.
KernelFactory MakeFewQueriesKernel;

}  // namespace sluice::cpu

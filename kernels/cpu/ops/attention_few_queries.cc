// Attention for a step of generation, whose cost is that of reading the keys and values. Threads share out
// the blocks of keys in use, and each block serves all the heads of its group while it is in the cache. Its
// results are kept apart and merged in order, so they do not depend on the threads.
#include "kernels/cpu/ops/attention_base.h"

namespace sluice::cpu {
namespace {

class FewQueriesKernel final : public AttentionBase {
 public:
  FewQueriesKernel(const KernelSpec& spec, const Context& context)
      : AttentionBase(spec, context),
        key_heads_(geometry().heads / geometry().group),
        group_rows_(geometry().group * geometry().queries),
        most_blocks_(CeilDiv(geometry().keys, kAttentionBlock)),
        share_pitch_(pitch() + context.code->lanes),
        shares_(Reserve<float>(geometry().samples * key_heads_ * most_blocks_ * group_rows_ * share_pitch_)),
        rows_(Reserve<float>(group_rows_ * pitch(), context.threads)),
        keys_(Reserve<float>(kAttentionBlock * pitch(), context.threads)),
        values_(Reserve<float>(kAttentionBlock * pitch(), context.threads)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    int64_t total = 0;
    for (int64_t sample = 0; sample < geometry().samples; ++sample) {
      const Reach blocks = SightOf(args, sample).blocks();
      total += (blocks.end - blocks.begin) * key_heads_;
    }
    const int parts = context().PartsFor(total * kAttentionBlock * pitch());
    context().Parallel(parts, [&](int part) { AttendToBlocks(args, part, ShareOf(total, parts, part)); });
    const int64_t heads = geometry().samples * geometry().heads;
    const int mergers = context().PartsFor(total * group_rows_ * pitch());
    context().Parallel(mergers, [&](int part) {
      const Range own = ShareOf(heads, mergers, part);
      for (int64_t head = own.begin; head < own.begin + own.size; ++head)
        Merge(args, head, rows_.In(args, part));
    });
    return absl::OkStatus();
  }

 private:
  Sight SightOf(const KernelArgs& args, int64_t sample) const {
    return {geometry(), MasksIn(args), sample, {0, geometry().queries}};
  }

  // A block's share of the result of each query of the group.
  float* SharesOf(const KernelArgs& args, int64_t key_head, int64_t block) const {
    return shares_.In(args) + (key_head * most_blocks_ + block) * group_rows_ * share_pitch_;
  }

  // `own` counts the blocks in use, over all key heads.
  void AttendToBlocks(const KernelArgs& args, int part, Range own) const {
    const int64_t queries = geometry().queries;
    float* rows = rows_.In(args, part);
    for (int64_t key_head = 0; key_head < geometry().samples * key_heads_; ++key_head) {
      Sight sight = SightOf(args, key_head / key_heads_);
      const Reach blocks = sight.blocks();
      const auto [begin, end] =
          Reach{blocks.begin + own.begin, blocks.begin + own.begin + own.size}.Within(blocks);
      own.begin -= blocks.end - blocks.begin;
      for (int64_t i = 0; begin < end && i < geometry().group; ++i)
        Read(args, 0, key_head * geometry().group + i, {0, queries}, rows + i * queries * pitch());
      for (int64_t index = begin; index < end; ++index) {
        const ScoreBlock block = sight.Look(index);
        const Range keys{block.first_key, block.keys};
        loops().attend_few(geometry(), block,
                           {.queries = {rows, pitch()},
                            .keys = View(args, 1, key_head, keys, keys_.In(args, part)),
                            .values = View(args, 2, key_head, keys, values_.In(args, part)),
                            .more_follow = index + 1 < end,
                            .shares = SharesOf(args, key_head, index)});
      }
    }
  }

  void Merge(const KernelArgs& args, int64_t head, float* rows) const {
    const int64_t queries = geometry().queries;
    const Reach blocks = SightOf(args, head / geometry().heads).blocks();
    const float* shares = SharesOf(args, head / geometry().group, blocks.begin) +
                          head % geometry().group * queries * share_pitch_;
    for (int64_t query = 0; query < queries; ++query) {
      Output(args, 1)[head * queries + query] =
          loops().merge({shares + query * share_pitch_, group_rows_ * share_pitch_},
                        blocks.end - blocks.begin, pitch(), rows + query * pitch());
    }
    Write(args, 0, head, {0, queries}, rows);
  }

  int64_t key_heads_;  // Of each sample.
  int64_t group_rows_;
  int64_t most_blocks_;
  int64_t share_pitch_;
  Scratch<float> shares_, rows_, keys_, values_;
};

}  // namespace

std::unique_ptr<CpuKernel> MakeFewQueriesKernel(const KernelSpec& spec, const Context& context) {
  return Make<FewQueriesKernel>(spec, context);
}

}  // namespace sluice::cpu

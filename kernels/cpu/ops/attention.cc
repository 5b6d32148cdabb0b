// Attention and its gradient, a block of queries against a block of keys at a time. A thread works on one
// head, whose keys and values it copies to dense f32 as it comes to need them.
#include <atomic>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/cpu/ops/attention_base.h"
#include "kernels/cpu/vector/element_loops.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kBlock = kAttentionBlock;

// Each head is cut into pieces, which take its blocks in turn, so that causal ones have like amounts of work.
// No sum is shared between pieces, so results do not depend on the threads.
struct Piece {
  int64_t head = 0;
  int64_t index = 0;
  int64_t count = 1;

  bool Owns(int64_t row) const { return row / kBlock % count == index; }
};

Range BlockAt(int64_t begin, int64_t end) { return {begin, std::min(kBlock, end - begin)}; }

class BlockAttention : public AttentionBase {
 protected:
  // There are about `pieces_per_thread` pieces for each thread, if there are fewer heads than that.
  BlockAttention(const KernelSpec& spec, const Context& context, int pieces_per_thread)
      : AttentionBase(spec, context) {
    const int64_t heads = geometry().samples * geometry().heads;
    const int threads = context.PartsFor(spec.inputs[0].size() + spec.inputs[1].size());
    if (threads > 1) {
      pieces_ = std::max<int64_t>(
          std::min(threads * pieces_per_thread / heads, CeilDiv(geometry().queries, kBlock)), 1);
    }
    parts_ = static_cast<int>(std::clamp<int64_t>(heads * pieces_, 1, threads));
    keys_ = ReserveRows(geometry().keys);
    values_ = ReserveRows(geometry().keys);
    copied_ = Reserve<bool>(CeilDiv(geometry().keys, kBlock), parts_);
    rows_ = ReserveRows(kBlock);
    queries_ = ReserveRows(kBlock);
    sums_ = ReserveRows(kBlock);
    scores_ = ReserveBlock();
  }

  // Room for rows of the head size, or with kBlock of them for their transpose.
  Scratch<float> ReserveRows(int64_t rows) { return Reserve<float>(rows * pitch(), parts_); }
  Scratch<float> ReserveBlock() { return Reserve<float>(kBlock * kBlock, parts_); }

  // One thread's means.
  struct Worker {
    const KernelArgs& args;
    int part;
    uint64_t dropout_key;
    float* keys;
    float* values;
    bool* copied;    // For each block of those two.
    float* rows;     // On their way to or from being transposed.
    float* queries;  // Transposed, and times the scale.
    float* sums;     // y or dq, transposed.
    float* scores;
    int64_t key_head = -1;
    Piece piece{};
    QueryState state{};
  };

  void ForEachPiece(const KernelArgs& args, absl::FunctionRef<void(Worker&)> run) const {
    const int64_t total = geometry().samples * geometry().heads * pieces_;
    const uint64_t dropout_key = geometry().DropoutKey(StepIn(args));
    std::atomic<int64_t> next = 0;
    context().Parallel(parts_, [&](int part) {
      Worker worker{args,
                    part,
                    dropout_key,
                    keys_.In(args, part),
                    values_.In(args, part),
                    copied_.In(args, part),
                    rows_.In(args, part),
                    queries_.In(args, part),
                    sums_.In(args, part),
                    scores_.In(args, part)};
      for (int64_t item = next++; item < total; item = next++) {
        worker.piece = {item / pieces_, item % pieces_, pieces_};
        const int64_t key_head = worker.piece.head / geometry().group;
        if (std::exchange(worker.key_head, key_head) != key_head)
          std::fill_n(worker.copied, CeilDiv(geometry().keys, kBlock), false);
        run(worker);
      }
    });
  }

  // Leaves the rows both as they are and, times `factor`, as columns.
  void ReadBlock(const Worker& worker, size_t input, Range queries, float factor, float* rows,
                 float* columns) const {
    Read(worker.args, input, worker.piece.head, queries, rows);
    std::fill(rows + queries.size * pitch(), rows + RoundUp(queries.size, code().lanes) * pitch(), 0.0F);
    loops().transpose(rows, pitch(), queries.size, geometry().size, factor, columns, kBlock);
  }

  void BeginQueries(Worker& worker, Range queries) const {
    ReadBlock(worker, 0, queries, geometry().scale, worker.rows, worker.queries);
    std::fill_n(worker.sums, kBlock * pitch(), 0.0F);
    for (int64_t i = 0; geometry().dropout.threshold > 0 && i < queries.size; ++i) {
      const DropoutSeed seed = geometry().SeedOf(worker.dropout_key, worker.piece.head, queries.begin + i);
      worker.state.seed_start[i] = seed.start;
      worker.state.seed_stride[i] = seed.stride;
    }
  }

  // Writes the sums to the first output.
  void EndQueries(const Worker& worker, Range queries) const {
    loops().transpose(worker.sums, kBlock, geometry().size, queries.size, 1, worker.rows, pitch());
    Write(worker.args, 0, worker.piece.head, queries, worker.rows);
  }

  // Calls `run` for each block of keys that the queries see.
  void ForEachKeyBlock(const Worker& worker, Range queries,
                       absl::FunctionRef<void(const ScoreBlock&)> run) const {
    const int64_t sample = worker.piece.head / geometry().heads;
    const AttentionMasks masks = MasksIn(worker.args);
    const Reach in_use =
        geometry().KeysSeenBy({0, geometry().queries}, geometry().FirstPosition(masks, sample));
    Sight sight(geometry(), masks, sample, queries);
    const Reach blocks = sight.blocks();
    bool first = true;
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      ScoreBlock block = sight.Look(index);
      if (block.keys == 0) continue;
      if (!std::exchange(worker.copied[index], true)) {
        const auto [begin, end] = Reach{index * kBlock, (index + 1) * kBlock}.Within(in_use);
        Read(worker.args, 1, worker.key_head, {begin, end - begin}, worker.keys + begin * pitch());
        Read(worker.args, 2, worker.key_head, {begin, end - begin}, worker.values + begin * pitch());
      }
      block.first = std::exchange(first, false);
      block.scores = worker.scores;
      run(block);
    }
  }

  // out[key][query] = rows[key] . columns[][query], where `rows` are those of a whole head.
  void Compare(const ScoreBlock& block, const float* rows, const float* columns, float* out) const {
    loops().multiply({.rows = block.keys,
                      .depth = geometry().size,
                      .columns = block.queries,
                      .a = rows + block.first_key * pitch(),
                      .a_row = pitch(),
                      .b = columns,
                      .c = out,
                      .pitch = kBlock,
                      .triangle = block.diagonal ? Triangle::kResult : Triangle::kNone});
  }

  // sums[][query] += the sum over keys of weights[key][query] * rows[key].
  void SumOverKeys(const ScoreBlock& block, const float* weights, const float* rows, float* sums) const {
    loops().multiply({.rows = geometry().size,
                      .depth = block.keys,
                      .columns = block.queries,
                      .a = rows + block.first_key * pitch(),
                      .a_row = 1,
                      .a_step = pitch(),
                      .b = weights,
                      .c = sums,
                      .pitch = kBlock,
                      .accumulate = true,
                      .triangle = block.diagonal ? Triangle::kRight : Triangle::kNone});
  }

 private:
  int64_t pieces_ = 1;
  int parts_ = 1;
  Scratch<bool> copied_;
  Scratch<float> keys_, values_, rows_, queries_, sums_, scores_;
};

class AttentionKernel final : public BlockAttention {
 public:
  AttentionKernel(const KernelSpec& spec, const Context& context) : BlockAttention(spec, context, 8) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    ForEachPiece(args, [&](Worker& worker) {
      for (int64_t query = 0; query < geometry().queries; query += kBlock) {
        if (worker.piece.Owns(query)) Attend(worker, BlockAt(query, geometry().queries));
      }
    });
    return absl::OkStatus();
  }

 private:
  void Attend(Worker& worker, Range queries) const {
    QueryState& state = worker.state;
    BeginQueries(worker, queries);
    std::ranges::fill(state.shift, std::numeric_limits<float>::lowest());
    std::ranges::fill(state.sum, 0.0F);
    ForEachKeyBlock(worker, queries, [&](const ScoreBlock& block) {
      Compare(block, worker.keys, worker.queries, block.scores);
      loops().weigh(geometry(), block, state, worker.sums);
      SumOverKeys(block, block.scores, worker.values, worker.sums);
    });
    loops().normalize(geometry(), queries.size, state, worker.sums);
    EndQueries(worker, queries);
    std::copy_n(state.shift, queries.size,
                Output(worker.args, 1) + worker.piece.head * geometry().queries + queries.begin);
  }
};

// A piece makes the gradients of the queries and keys that it owns. Where a head has several pieces, two of
// them compute most blocks of scores, so heads are cut only to give idle threads work. The heads of a group
// each make their own terms of dk and dv, which are added at the end: there may be fewer groups than threads.
class AttentionGradKernel final : public BlockAttention {
 public:
  AttentionGradKernel(const KernelSpec& spec, const Context& context)
      : BlockAttention(spec, context, 1),
        grouped_(geometry().group > 1),
        head_floats_(geometry().keys * pitch()),
        key_grads_(ReserveTerms()),
        value_grads_(ReserveTerms()),
        dy_rows_(ReserveRows(kBlock)),
        dy_columns_(ReserveRows(kBlock)),
        score_grads_(ReserveBlock()) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    ForEachPiece(args, [&](Worker& worker) {
      float* dk = TermsOf(worker, key_grads_);
      float* dv = TermsOf(worker, value_grads_);
      ForOwnKeys(worker.piece, [&](Range keys) {
        for (float* grads : {dk, dv}) std::fill_n(grads + keys.begin * pitch(), keys.size * pitch(), 0.0F);
      });
      for (int64_t query = 0; query < geometry().queries; query += kBlock)
        AddGradients(worker, BlockAt(query, geometry().queries), dk, dv);
      if (grouped_) return;
      ForOwnKeys(worker.piece, [&](Range keys) {
        Write(args, 1, worker.key_head, keys, dk + keys.begin * pitch());
        Write(args, 2, worker.key_head, keys, dv + keys.begin * pitch());
      });
    });
    if (grouped_) SumGroups(args);
    return absl::OkStatus();
  }

 private:
  Scratch<float> ReserveTerms() {
    return grouped_ ? Reserve<float>(geometry().samples * geometry().heads * head_floats_)
                    : ReserveRows(geometry().keys);
  }
  float* TermsOf(const Worker& worker, const Scratch<float>& terms) const {
    return grouped_ ? terms.In(worker.args) + worker.piece.head * head_floats_
                    : terms.In(worker.args, worker.part);
  }

  void ForOwnKeys(const Piece& piece, absl::FunctionRef<void(Range)> run) const {
    for (int64_t key = piece.index * kBlock; key < geometry().keys; key += piece.count * kBlock)
      run(BlockAt(key, geometry().keys));
  }

  void SumGroups(const KernelArgs& args) const {
    const int64_t heads = geometry().samples * geometry().heads;
    const int64_t blocks = CeilDiv(geometry().keys, kBlock);
    const ElementLoop add = code().elements->apply(ScalarOp::kAdd, /*floats=*/true);
    const int parts = context().PartsFor(heads * head_floats_);
    context().Parallel(parts, [&](int part) {
      const Range own = ShareOf(heads / geometry().group * blocks, parts, part);
      for (int64_t item = own.begin; item < own.begin + own.size; ++item) {
        const int64_t key_head = item / blocks;
        const Range keys = BlockAt(item % blocks * kBlock, geometry().keys);
        for (const size_t output : {1, 2}) {
          float* sums = (output == 1 ? key_grads_ : value_grads_).In(args) +
                        key_head * geometry().group * head_floats_ + keys.begin * pitch();
          for (int64_t i = 1; i < geometry().group; ++i)
            add(sums, sums, sums + i * head_floats_, nullptr, keys.size * pitch());
          Write(args, output, key_head, keys, sums);
        }
      }
    });
  }

  void AddGradients(Worker& worker, Range queries, float* dk, float* dv) const {
    float* dy_rows = dy_rows_.In(worker.args, worker.part);
    float* dy_columns = dy_columns_.In(worker.args, worker.part);
    float* grads = score_grads_.In(worker.args, worker.part);
    QueryState& state = worker.state;
    ReadBlock(worker, 5, queries, 1, dy_rows, dy_columns);
    Read(worker.args, 3, worker.piece.head, queries, worker.rows);
    loops().dots(worker.rows, dy_rows, pitch(), queries.size, geometry().size, state.sum);
    std::copy_n(Input(worker.args, 4) + worker.piece.head * geometry().queries + queries.begin, queries.size,
                state.shift);
    // A query that sees no key has only scores of -inf, from which its log sum cannot be subtracted.
    std::replace(state.shift, state.shift + queries.size, -INFINITY, 0.0F);
    BeginQueries(worker, queries);

    const bool own_queries = worker.piece.Owns(queries.begin);
    ForEachKeyBlock(worker, queries, [&](const ScoreBlock& block) {
      const bool own_keys = worker.piece.Owns(block.first_key);
      if (!own_queries && !own_keys) return;
      Compare(block, worker.keys, worker.queries, block.scores);
      Compare(block, worker.values, dy_columns, grads);
      loops().weigh_grad(geometry(), block, state, grads);
      if (own_queries) SumOverKeys(block, grads, worker.keys, worker.sums);
      if (!own_keys) return;
      SumOverQueries(block, grads, worker.rows, dk);
      SumOverQueries(block, block.scores, dy_rows, dv);
    });
    if (own_queries) EndQueries(worker, queries);
  }

  // sums[key] += the sum over queries of weights[key][query] * rows[query].
  void SumOverQueries(const ScoreBlock& block, const float* weights, const float* rows, float* sums) const {
    loops().multiply({.rows = block.keys,
                      .depth = block.queries,
                      .columns = geometry().size,
                      .a = weights,
                      .a_row = kBlock,
                      .b = rows,
                      .c = sums + block.first_key * pitch(),
                      .pitch = pitch(),
                      .accumulate = true,
                      .triangle = block.diagonal ? Triangle::kLeft : Triangle::kNone});
  }

  bool grouped_;
  int64_t head_floats_;
  Scratch<float> key_grads_, value_grads_, dy_rows_, dy_columns_, score_grads_;
};

std::unique_ptr<CpuKernel> MakeAttention(const KernelSpec& spec, const Context& context) {
  return HasFewQueries(spec) ? MakeFewQueriesKernel(spec, context) : Make<AttentionKernel>(spec, context);
}

const KernelEntry kAttentionEntry(ops::kAttention, MakeAttention);
const KernelEntry kAttentionGradEntry(ops::kAttentionGrad, Make<AttentionGradKernel>);

}  // namespace

}  // namespace sluice::cpu

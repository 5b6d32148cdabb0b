// Attention and its gradient, a block of queries against a block of keys at a time. A thread works on one
// head, whose keys and values it first copies to dense f32.
#include <atomic>
#include <limits>

#include "core/ops/attention.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/vector/attention_loops.h"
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

class AttentionBase : public CpuKernel {
 protected:
  // There are about `pieces_per_thread` pieces for each thread, if there are fewer heads than that.
  AttentionBase(const KernelSpec& spec, const Context& context, int pieces_per_thread)
      : CpuKernel(context),
        geometry_(AttentionGeometryOf(spec)),
        dtype_(spec.inputs[0].dtype),
        pitch_(RoundUp(geometry_.size, context.code->lanes)) {
    for (const TensorType& type : spec.inputs)
      input_strides_.push_back(type.rank() == 4 ? HeadStridesOf(type) : HeadStrides());
    for (const TensorType& type : spec.outputs)
      output_strides_.push_back(type.rank() == 4 ? HeadStridesOf(type) : HeadStrides());
    const int64_t heads = geometry_.samples * geometry_.heads;
    const int threads = context.PartsFor(spec.inputs[0].size() + spec.inputs[1].size());
    if (threads > 1) {
      pieces_ = std::max<int64_t>(
          std::min(threads * pieces_per_thread / heads, CeilDiv(geometry_.queries, kBlock)), 1);
    }
    parts_ = static_cast<int>(std::clamp<int64_t>(heads * pieces_, 1, threads));
    keys_ = ReserveRows(geometry_.keys);
    values_ = ReserveRows(geometry_.keys);
    rows_ = ReserveRows(kBlock);
    queries_ = ReserveRows(kBlock);
    sums_ = ReserveRows(kBlock);
    scores_ = ReserveBlock();
  }

  const AttentionGeometry& geometry() const { return geometry_; }
  const AttentionLoops& loops() const { return *code().attention; }
  int64_t pitch() const { return pitch_; }

  // Room for rows of the head size, or with kBlock of them for their transpose.
  Scratch<float> ReserveRows(int64_t rows) { return Reserve<float>(rows * pitch_, parts_); }
  Scratch<float> ReserveBlock() { return Reserve<float>(kBlock * kBlock, parts_); }

  // One thread's means.
  struct Worker {
    const KernelArgs& args;
    int part;
    uint64_t dropout_key;
    float* keys;
    float* values;
    float* rows;     // On their way to or from being transposed.
    float* queries;  // Transposed, and times the scale.
    float* sums;     // y or dq, transposed.
    float* scores;
    Piece piece{};
    QueryState state{};
  };

  // Calls `run` for each piece, with its head's keys and values read.
  void ForEachPiece(const KernelArgs& args, size_t step_input, absl::FunctionRef<void(Worker&)> run) const {
    const int64_t total = geometry_.samples * geometry_.heads * pieces_;
    const uint64_t dropout_key = geometry_.DropoutKey(Input<int64_t>(args, step_input));
    std::atomic<int64_t> next = 0;
    context().Parallel(parts_, [&](int part) {
      Worker worker{args,
                    part,
                    dropout_key,
                    keys_.In(args, part),
                    values_.In(args, part),
                    rows_.In(args, part),
                    queries_.In(args, part),
                    sums_.In(args, part),
                    scores_.In(args, part)};
      for (int64_t item = next++; item < total; item = next++) {
        worker.piece = {item / pieces_, item % pieces_, pieces_};
        Read(worker, 1, {0, geometry_.keys}, worker.keys);
        Read(worker, 2, {0, geometry_.keys}, worker.values);
        run(worker);
      }
    });
  }

  void Read(const Worker& worker, size_t input, Range rows, float* to) const {
    const HeadStrides& strides = input_strides_[input];
    const int64_t width = SizeOf(dtype_);
    const ElementLoop load = code().elements->load(dtype_);
    const int64_t first = geometry_.Offset(strides, worker.piece.head, rows.begin);
    for (int64_t i = 0; i < rows.size; ++i, to += pitch_) {
      const std::byte* from = Input<std::byte>(worker.args, input) + (first + i * strides.row) * width;
      // The rows are usually too far apart for the CPU to foresee.
      constexpr int64_t kAhead = 8;
      for (int64_t byte = 0; i + kAhead < rows.size && byte < geometry_.size * width; byte += kCacheLine)
        __builtin_prefetch(from + kAhead * strides.row * width + byte);
      load(to, from, nullptr, nullptr, geometry_.size);
      std::fill(to + geometry_.size, to + pitch_, 0.0F);
    }
  }

  void Write(const Worker& worker, size_t output, Range rows, const float* from) const {
    const HeadStrides& strides = output_strides_[output];
    const int64_t width = SizeOf(dtype_);
    const ElementLoop store = code().elements->store(dtype_);
    const int64_t first = geometry_.Offset(strides, worker.piece.head, rows.begin);
    for (int64_t i = 0; i < rows.size; ++i) {
      store(Output<std::byte>(worker.args, output) + (first + i * strides.row) * width, from + i * pitch_,
            nullptr, nullptr, geometry_.size);
    }
  }

  // Leaves the rows both as they are and, times `factor`, as columns.
  void ReadBlock(const Worker& worker, size_t input, Range queries, float factor, float* rows,
                 float* columns) const {
    Read(worker, input, queries, rows);
    std::fill(rows + queries.size * pitch_, rows + RoundUp(queries.size, code().lanes) * pitch_, 0.0F);
    loops().transpose(rows, pitch_, queries.size, geometry_.size, factor, columns, kBlock);
  }

  void BeginQueries(Worker& worker, Range queries) const {
    ReadBlock(worker, 0, queries, geometry_.scale, worker.rows, worker.queries);
    std::fill_n(worker.sums, kBlock * pitch_, 0.0F);
    for (int64_t i = 0; geometry_.dropout.threshold > 0 && i < queries.size; ++i) {
      const DropoutSeed seed = geometry_.SeedOf(worker.dropout_key, worker.piece.head, queries.begin + i);
      worker.state.seed_start[i] = seed.start;
      worker.state.seed_stride[i] = seed.stride;
    }
  }

  // Writes the sums to the first output.
  void EndQueries(const Worker& worker, Range queries) const {
    loops().transpose(worker.sums, kBlock, geometry_.size, queries.size, 1, worker.rows, pitch_);
    Write(worker, 0, queries, worker.rows);
  }

  // Calls `run` for each block of keys that the queries see.
  void ForEachKeyBlock(const Worker& worker, Range queries,
                       absl::FunctionRef<void(const ScoreBlock&)> run) const {
    const int64_t end = geometry_.KeysSeenBy(queries.begin + queries.size);
    for (int64_t key = 0; key < end; key += kBlock) {
      run({key, BlockAt(key, end).size, queries.size, geometry_.causal && key == queries.begin,
           worker.scores});
    }
  }

  // out[key][query] = rows[key] . columns[][query], where `rows` are those of a whole head.
  void Compare(const ScoreBlock& block, const float* rows, const float* columns, float* out) const {
    loops().multiply({.rows = block.keys,
                      .depth = geometry_.size,
                      .columns = block.queries,
                      .a = rows + block.first_key * pitch_,
                      .a_row = pitch_,
                      .b = columns,
                      .c = out,
                      .pitch = kBlock,
                      .triangle = block.diagonal ? Triangle::kResult : Triangle::kNone});
  }

  // sums[][query] += the sum over keys of weights[key][query] * rows[key].
  void SumOverKeys(const ScoreBlock& block, const float* weights, const float* rows, float* sums) const {
    loops().multiply({.rows = geometry_.size,
                      .depth = block.keys,
                      .columns = block.queries,
                      .a = rows + block.first_key * pitch_,
                      .a_row = 1,
                      .a_step = pitch_,
                      .b = weights,
                      .c = sums,
                      .pitch = kBlock,
                      .accumulate = true,
                      .triangle = block.diagonal ? Triangle::kRight : Triangle::kNone});
  }

 private:
  AttentionGeometry geometry_;
  DType dtype_;
  int64_t pitch_;
  std::vector<HeadStrides> input_strides_;
  std::vector<HeadStrides> output_strides_;
  int64_t pieces_ = 1;
  int parts_ = 1;
  Scratch<float> keys_, values_, rows_, queries_, sums_, scores_;
};

class AttentionKernel final : public AttentionBase {
 public:
  AttentionKernel(const KernelSpec& spec, const Context& context) : AttentionBase(spec, context, 8) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    ForEachPiece(args, /*step_input=*/3, [&](Worker& worker) {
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
// them compute most blocks of scores, so heads are cut only to give idle threads work.
class AttentionGradKernel final : public AttentionBase {
 public:
  AttentionGradKernel(const KernelSpec& spec, const Context& context)
      : AttentionBase(spec, context, 1),
        key_grads_(ReserveRows(geometry().keys)),
        value_grads_(ReserveRows(geometry().keys)),
        dy_rows_(ReserveRows(kBlock)),
        dy_columns_(ReserveRows(kBlock)),
        score_grads_(ReserveBlock()) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    ForEachPiece(args, /*step_input=*/6, [&](Worker& worker) {
      float* dk = key_grads_.In(args, worker.part);
      float* dv = value_grads_.In(args, worker.part);
      for (float* grads : {dk, dv}) std::fill_n(grads, geometry().keys * pitch(), 0.0F);
      for (int64_t query = 0; query < geometry().queries; query += kBlock)
        AddGradients(worker, BlockAt(query, geometry().queries), dk, dv);
      for (int64_t key = 0; key < geometry().keys; key += kBlock) {
        if (!worker.piece.Owns(key)) continue;
        Write(worker, 1, BlockAt(key, geometry().keys), dk + key * pitch());
        Write(worker, 2, BlockAt(key, geometry().keys), dv + key * pitch());
      }
    });
    return absl::OkStatus();
  }

 private:
  void AddGradients(Worker& worker, Range queries, float* dk, float* dv) const {
    float* dy_rows = dy_rows_.In(worker.args, worker.part);
    float* dy_columns = dy_columns_.In(worker.args, worker.part);
    float* grads = score_grads_.In(worker.args, worker.part);
    QueryState& state = worker.state;
    ReadBlock(worker, 5, queries, 1, dy_rows, dy_columns);
    Read(worker, 3, queries, worker.rows);
    loops().dots(worker.rows, dy_rows, pitch(), queries.size, geometry().size, state.sum);
    std::copy_n(Input(worker.args, 4) + worker.piece.head * geometry().queries + queries.begin, queries.size,
                state.shift);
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

  Scratch<float> key_grads_, value_grads_, dy_rows_, dy_columns_, score_grads_;
};

const KernelEntry kAttentionEntry(ops::kAttention, Make<AttentionKernel>);
const KernelEntry kAttentionGradEntry(ops::kAttentionGrad, Make<AttentionGradKernel>);

}  // namespace

}  // namespace sluice::cpu

#include "kernels/cpu/ops/attention_base.h"

#include "kernels/cpu/vector/element_loops.h"

namespace sluice::cpu {

Sight::Sight(const AttentionGeometry& geometry, const AttentionMasks& masks, int64_t sample, Range queries)
    : geometry_(geometry),
      queries_{queries.begin, queries.begin + queries.size},
      first_position_(geometry.FirstPosition(masks, sample)),
      keys_(geometry.KeysSeenBy(queries_, first_position_)) {
  if (masks.key_segments == nullptr) return;
  query_segments_ = masks.query_segments + sample * geometry.queries;
  key_segments_ = masks.key_segments + sample * geometry.keys;
}

Reach Sight::blocks() const {
  if (keys_.begin == keys_.end) return {};
  return {keys_.begin / kAttentionBlock, CeilDiv(keys_.end, kAttentionBlock)};
}

uint64_t Sight::InReachOf(int64_t key) const {
  const auto [begin, end] = geometry_.QueriesSeeing({key, key + 1}, first_position_).Within(queries_);
  return begin == end ? 0 : ~uint64_t{0} >> (kAttentionBlock - (end - begin)) << (begin - queries_.begin);
}

inline uint64_t Sight::InSegmentOf(int64_t key) {
  if (key_segments_ == nullptr) return ~uint64_t{0};
  if (const int64_t id = key_segments_[key]; segment_ != id) {
    segment_ = id;
    in_segment_ = 0;
    for (int64_t query = queries_.end - 1; query >= queries_.begin; --query)
      in_segment_ = in_segment_ << 1 | (query_segments_[query] == id ? 1 : 0);
  }
  return in_segment_;
}

ScoreBlock Sight::Look(int64_t block) {
  auto [begin, end] = Reach{block * kAttentionBlock, (block + 1) * kAttentionBlock}.Within(keys_);
  const auto seen_by = [&](int64_t key) {
    const uint64_t in_segment = InSegmentOf(key);
    return in_segment == 0 ? 0 : in_segment & InReachOf(key);
  };
  while (begin < end && seen_by(begin) == 0) ++begin;
  if (begin == end) return {};
  while (seen_by(end - 1) == 0) --end;
  const int64_t queries = queries_.end - queries_.begin;
  const uint64_t all = ~uint64_t{0} >> (kAttentionBlock - queries);
  bool whole = (InReachOf(begin) & InReachOf(end - 1)) == all;
  for (int64_t key = begin; whole && key_segments_ != nullptr && key < end; ++key)
    whole = InSegmentOf(key) == all;
  for (int64_t key = begin; !whole && key < end; ++key) seen_by_[key - begin] = seen_by(key);
  return {.first_key = begin,
          .keys = end - begin,
          .queries = queries,
          .diagonal = geometry_.causal && begin == first_position_ + queries_.begin,
          .seen_by = whole ? nullptr : seen_by_};
}

AttentionBase::AttentionBase(const KernelSpec& spec, const Context& context)
    : CpuKernel(context),
      geometry_(AttentionGeometryOf(spec)),
      extras_(ops::AttentionExtrasOf(spec)),
      dtype_(spec.inputs[0].dtype),
      pitch_(RoundUp(geometry_.size, context.code->lanes)) {
  const auto heads_of = [](const TensorType& type) {
    return type.rank() == 4 ? Heads{type.shape[1], HeadStridesOf(type)} : Heads();
  };
  std::ranges::transform(spec.inputs, std::back_inserter(inputs_), heads_of);
  std::ranges::transform(spec.outputs, std::back_inserter(outputs_), heads_of);
}

AttentionMasks AttentionBase::MasksIn(const KernelArgs& args) const {
  return {Input<int64_t>(args, extras_.query_segments), Input<int64_t>(args, extras_.key_segments),
          Input<int64_t>(args, extras_.offsets)};
}

void AttentionBase::Read(const KernelArgs& args, size_t input, int64_t head, Range rows, float* to) const {
  const int64_t width = SizeOf(dtype_);
  const int64_t stride = inputs_[input].strides.row;
  const ElementLoop load = code().elements->load(dtype_);
  const std::byte* from = Input<std::byte>(args, input) + inputs_[input].Offset(head, rows.begin) * width;
  if (stride == pitch_ && geometry_.size == pitch_)
    return load(to, from, nullptr, nullptr, rows.size * pitch_);
  for (int64_t i = 0; i < rows.size; ++i, from += stride * width, to += pitch_) {
    // The rows are usually too far apart for the CPU to foresee.
    constexpr int64_t kAhead = 8;
    for (int64_t byte = 0; i + kAhead < rows.size && byte < geometry_.size * width; byte += kCacheLine)
      __builtin_prefetch(from + kAhead * stride * width + byte);
    load(to, from, nullptr, nullptr, geometry_.size);
    std::fill(to + geometry_.size, to + pitch_, 0.0F);
  }
}

void AttentionBase::Write(const KernelArgs& args, size_t output, int64_t head, Range rows,
                          const float* from) const {
  const int64_t width = SizeOf(dtype_);
  const int64_t stride = outputs_[output].strides.row;
  const ElementLoop store = code().elements->store(dtype_);
  std::byte* to = Output<std::byte>(args, output) + outputs_[output].Offset(head, rows.begin) * width;
  for (int64_t i = 0; i < rows.size; ++i)
    store(to + i * stride * width, from + i * pitch_, nullptr, nullptr, geometry_.size);
}

FloatRows AttentionBase::View(const KernelArgs& args, size_t input, int64_t head, Range rows,
                              float* room) const {
  if (dtype_ == DType::kF32 && geometry_.size == pitch_)
    return {Input(args, input) + inputs_[input].Offset(head, rows.begin), inputs_[input].strides.row};
  Read(args, input, head, rows, room);
  return {room, pitch_};
}

}  // namespace sluice::cpu

// The primitive ops: the contract between the compiler and the kernels.
//
// Tensors are f32 and row-major unless said otherwise. Shapes are logical, whatever the layout. An
// attribute `shape` is that of the first output. Any input may be empty. Other headers here have the rest.
#pragma once

#include <limits>
#include <optional>

#include "core/graph/op.h"
#include "core/sampling_options.h"

namespace sluice::ops {

// ---- elementwise.cc

struct ElementwiseAttrs {
  Expr expr;
  Shape shape;
};
// (inputs...) -> one output for each result of `expr`, all of `shape` and of one layout.
// Inputs broadcast to `shape` as in NumPy, each in any layout of its own; there may be none. With a
// bare input as its expression this is the op that copies, broadcasts and changes layouts.
// Any output may be written over any input of exactly its type, so read an element's inputs first.
// f16 and bf16 are computed in f32, and rounded to the nearest even where they are cast or stored.
extern const OpDef kElementwise;

// ---- elementwise_group.cc

struct GroupAttrs {
  Expr expr;
  int64_t members = 1;
  bool summed = false;
};
// (the inputs of each of the `members` in turn) -> the results of `expr` for each in turn. A member's
// operands have one shape and layout, except for inputs that have one element in all members. With `summed`
// each result is f32, and its output is the sum of its elements, with all axes of size 1. Otherwise an output
// may be written over an input of its own member.
extern const OpDef kElementwiseGroup;

// ---- reduce.cc

struct ReduceAttrs {
  Shape axes;
  bool detached = false;    // It passes no gradient back.
  bool replicated = false;  // Several ranks compute it, and must get the same bits.
};
// (x) -> x with the sorted `axes` reduced to size 1. f32 or i64, in any layout, which the output keeps.
// The sum of nothing is 0. The maximum of nothing is the lowest value, and of a NaN is NaN.
extern const OpDef kReduceSum;
extern const OpDef kReduceMax;

// ---- movement.cc. Any element type.

struct ReshapeAttrs {
  Shape shape;
};
struct TransposeAttrs {
  Shape order;
};
// Views, which have no kernel. Reshape takes `shape`, and keeps any layout of which that is a view.
// Transpose's output axis i is input axis `order`[i].
extern const OpDef kReshape;
extern const OpDef kTranspose;
struct BoxAttrs {
  Shape starts;
  Shape shape;
};
// The attributes of kConcat, and a trait of the ops in indexing.cc.
struct Along {
  int64_t axis = 0;
};
// These three work in any layout, which all their operands share.
// (x) -> the box of `shape` that begins at `starts`.
extern const OpDef kSlice;
// (x) -> zeros of `shape`, with x at `starts`.
extern const OpDef kPad;
// (xs...) -> one after another along `axis`.
extern const OpDef kConcat;

// ---- indexing.cc. Indices are i64. A negative one counts from the end of `axis`; one that is out of range
// even so reads as 0 and writes nothing. x has any layout; the indices are row-major, and their axes take the
// place of `axis` in memory. With `places` and `start`, x is a rank's share: the places from `start` on of an
// axis that has `places`. One that another rank holds reads as 0 and writes nothing.

struct GatherAttrs {
  Along along;
  std::optional<int64_t> places;
  int64_t start = 0;
};
// (x, indices) -> x with `axis` replaced by the indices' axes. Any element type.
extern const OpDef kGather;

enum class Combine : uint8_t { kAssign, kAdd, kMul, kMax, kMin };
struct ScatterAttrs {
  GatherAttrs gather;
  Combine combine = Combine::kAssign;
  Shape shape;
};
// (x, indices, updates) -> x, with each slice of the updates combined, by `combine`, into the one
// that its index names. The updates have the shape of gather(x, indices), and are applied in the indices'
// order, so the result is deterministic. f32 or i64. It may be written over x. Without x, as gather's
// gradient, it adds into zeros of `shape`.
extern const OpDef kScatter;

struct PlacesAttrs {
  int64_t places = 0;
};
// (indices into an axis of so many `places`) -> for each, the row-major position of the last index that names
// its place. One that is out of range gets the number of indices.
extern const OpDef kLastEqual;

struct CumSumAttrs {
  Along along;
  bool reverse = false;
};
// (x) -> its running sums along `axis`, from the end if `reverse`. f32 or i64.
extern const OpDef kCumSum;

// ---- rotate.cc

// (x [...,2H], cosines, sines) -> x with each pair of elements i and H + i turned by its angle. x has any
// float type. The others are f32, of one shape that broadcasts to [...,H], and get no gradient. It may be
// written over x.
extern const OpDef kRotate;

// ---- top_k.cc

struct TopKAttrs {
  int64_t count = 0;
};
// (x) -> the i64 places of the `count` greatest elements of each row of its last axis, from the greatest on.
// f32 or i64. Of equal ones the earlier comes first, and a NaN is greater than any number.
extern const OpDef kTopK;

// ---- generators.cc

struct IotaAttrs {
  Shape shape;
  int64_t axis = 0;
  int64_t start = 0;
};
// () -> i64 of `shape`: `start` plus each element's index along `axis`.
extern const OpDef kIota;

struct RandomAttrs {
  Shape shape;
  Shape whole_shape;
  Shape starts;
  uint64_t key = 0;
  bool normal = false;
};
// (optional i64 scalar step) -> the box of `shape` at `starts` in a tensor of `whole_shape`. Each element is
// a pure function of `key`, the step and its row-major index in the whole tensor: standard normal if
// `normal`, else uniform on [0, 1).
extern const OpDef kRandom;

// ---- The traits of products. Their operands are all f32, f16 or bf16, and sums are in f32.

struct Rounding {
  bool f32_result = false;  // Otherwise it has the operands' type.
  bool tf32 = false;        // CUDA may round f32 operands.
  bool repeatable = false;  // The same bits on every rank and in every run.
};

// Once gradients are taken, and only if the Target offers it, a product may take (a, b, optional bias,
// optional residual like y) and give their sum. There is no residual without a bias, and y may be written
// over it. The bias is f32, but for a Target's `library_epilogues` it has the result's type. kConvGradInput
// has none of those, and only kMatMul has the last three.
struct Epilogue {
  bool relu = false;
  bool apart = false;      // Keeps the result off the residual.
  bool gelu = false;       // Its tanh form.
  bool keeps_sum = false;  // A second output is what GELU was given.
  // In place of all else: a second output has the sums of a (0) or b (1) along the inner axis.
  std::optional<int64_t> sums;
};

// The second operand may be the result of kPack.
struct Packing {
  std::optional<Shape> weight_shape;  // What that weight was.
};

// ---- matmul.cc

struct Transposes {
  bool a = false;
  bool b = false;
};
struct MatMulAttrs {
  Transposes transposes;
  Rounding rounding;
  Epilogue epilogue;
  Packing packing;
};
// (a, b) -> a b for each pair of matrices, each transposed first if `transposes` says so. The
// operands have the same axes, if any, before their last two. Two plain matrices may have an epilogue and a
// packed b, as a convolution may.
extern const OpDef kMatMul;

// ---- grouped_matmul.cc

struct GroupedMatMulAttrs {
  int64_t members = 0;
  bool bias = false;
  Transposes transposes;
  Rounding rounding;
};
// (a for each member, b for each, and if `bias` a vector for each) -> a b + bias for each of the `members`,
// with the transposes of matmul. The matrices differ in shape, and are all f32, f16 or bf16; sums are in f32.
extern const OpDef kGroupedMatMul;

// ---- routed_matmul.cc

struct RoutedMatMulAttrs {
  Transposes transposes;  // Only b: whether the matrices are [F,D], and not [D,F].
  Rounding rounding;
  int64_t groups = 1;  // G, on all ranks together.
  Shape shape;         // Only the gradient needs it.
};
// (x [G,...,D], w [E,D,F], i64 choices [G,...]) -> y [G,...,F]: each row times the matrix that it chooses.
// The matrices form G equal groups, and a row chooses by a number within its group. Any other number gives
// zeros.
extern const OpDef kRoutedMatMul;
// (a [G,...,D], b [G,...,F], choices) -> [E,D,F] of `shape`: for each matrix, the sum of the outer products
// of the rows that choose it, in their order.
extern const OpDef kRoutedOuterProducts;

// ---- conv.cc. Images [N,C,H,W] are channels-last; weights [O,C/groups,KH,KW] and their gradients are in
// the Target's conv_weight_layout.

struct ConvAttrs {
  // For height and width. Pads are on both sides.
  Shape strides{1, 1};
  Shape pads{0, 0};
  Shape dilations{1, 1};
  int64_t groups = 1;
  Shape shape;  // Only the gradients need it.
  Rounding rounding;
  Epilogue epilogue;
  Packing packing;
  // cuDNN's fast engines count elements in 32 bits, so a larger batch goes in parts. Tests lower it.
  int64_t most_elements = std::numeric_limits<int32_t>::max();
};
extern const OpDef kConv;            // (x, w) -> y
extern const OpDef kConvGradInput;   // (dy, w) -> dx of `shape`. Also the transposed convolution.
extern const OpDef kConvGradWeight;  // (x, dy) -> dw of `shape`

struct PackAttrs {
  Shape shape;
  fields::Words form;  // The back end's own.
};
// (w) -> a vector of `shape` that only this back end's kernels can read. Target::WeightPacking gives its
// attributes.
extern const OpDef kPack;

// ---- pool.cc. Any float type, channels-last.

struct PoolAttrs {
  // For height and width.
  Shape window;
  Shape strides;
  Shape pads;
  bool values_only = false;
  Shape shape;
};
// (x) -> (y, u8 choice). The choice is row * window width + column, within the padded window, of the first
// maximum. A NaN counts as greater than all before it, as in PyTorch. With `values_only` there is no choice.
extern const OpDef kMaxPool;
extern const OpDef kMaxPoolGrad;  // (dy, choice) -> dx of `shape`

// ---- upsample.cc. f32, f16 or bf16; row-major or channels-last, the same for input and output.

struct UpsampleAttrs {
  Shape shape;
  float step_y = 0;
  float step_x = 0;
};
// (x) -> y of `shape`. Row i of y is row min(floor(i * `step_y`), H - 1) of x, with the product in f32 as in
// PyTorch; columns likewise by `step_x`.
extern const OpDef kUpsample;
extern const OpDef kUpsampleGrad;  // (dy) -> dx of `shape`

// ---- resample.cc. x and y are as for upsampling, and are computed in f32.

// (x [N,C,H,W], rows [H',1+T], columns [W',1+U], and the tables of the transposed map, [H,1+T'] and [W,1+U'])
// -> y [N,C,H',W']. Each row of a table, in f32, is the first source of one result and then the weights of
// the sources from there on. One of weight 0 is not read. So it is its own gradient, with the tables swapped.
extern const OpDef kResample;

// For each result along one axis: its sources, which should be neighbours, and their weights.
using Taps = std::vector<std::vector<std::pair<int64_t, double>>>;
ValueId Resample(Graph& graph, ValueId x, const Taps& rows, const Taps& columns);

// ---- grid_sample.cc. f32, f16 or bf16, computed in f32. x is [N,C,H,W] or [N,C,D,H,W]; the grid is
// [N,H,W,2] or [N,D,H,W,3].

struct GridSampleAttrs {
  GridSampleOptions options;
  bool input_grad = false;
  bool grid_grad = false;
  Rounding rounding;  // Only `repeatable` counts.
};
extern const OpDef kGridSample;  // (x, grid) -> y
// (dy, x, grid) -> (dx if `input_grad`, dgrid if `grid_grad`)
extern const OpDef kGridSampleGrad;

// ---- batch_norm.cc. x is [N,C,...] and channels-last, so in memory a matrix of C columns. It, and all
// that is like it, has any float type.
//
// The samples form G consecutive groups, each normalised by itself. For each group, `rows` gives its
// samples in this x, and `counts` its samples on all ranks together. Either may be 0. Below,
// n = counts[g] * (values per sample and channel), mean = sum / n, var = max(squares / n - mean^2, 0),
// rstd = 1 / sqrt(var + `eps`) and xhat = (x - mean) * rstd.

struct BatchNormAttrs {
  Shape rows;
  Shape counts;
  double eps = 0;
  bool relu = false;
  int64_t total = 0;
  int64_t variance_total = 0;
};
// (x) -> f64 [G,2,C]: each group's sum and sum of squares over its rows here, exact enough that var
// is right for values such as 10000 +- 1.
extern const OpDef kBatchMoments;

// (x, moments, gamma [C], beta [C], optional residual like x) -> (y, mean_share [C], var_share [C]).
// y = xhat * gamma + beta, plus the residual, then through ReLU if `relu`.
// mean_share = sum over groups of mean * counts[g] / `total`.
// var_share = sum over groups with n > 1 of var * n / (n - 1) * counts[g] / `variance_total`.
// y may be written over x or the residual.
extern const OpDef kBatchNorm;

// (dy, x, moments, optional y, optional dy2) -> (sums [G,2,C], dgamma [C], dbeta [C], dz if y is given).
// dz is dy, plus dy2, and 0 where y <= 0. The sums are those of dz and of dz * xhat over each group's rows
// here; dbeta and dgamma are the same over all groups. dz may be written over dy or dy2.
extern const OpDef kBatchNormGradSums;

// (dz, x, moments, gamma, sums) -> dx = gamma * rstd * (dz - sums[g,0] / n - xhat * sums[g,1] / n).
// dx may be written over dz or x.
extern const OpDef kBatchNormGradInput;

// If the Target `absorbs_neighbours`, these two may have `relu`. Then they take dy, and each works out dz,
// which is 0 where xhat * gamma + beta <= 0. Their inputs are (dy, x, moments, gamma, beta) and
// (dy, x, moments, gamma, sums, beta).

}  // namespace sluice::ops

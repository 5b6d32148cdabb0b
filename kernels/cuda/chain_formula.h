// A chain as one scalar expression over a matrix, with sums along its rows and down its columns.
#pragma once

#include <optional>
#include <vector>

#include "core/backend/expr.h"
#include "core/ops/chain.h"
#include "core/ops/ops.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/cuda/place.h"
#include "kernels/shared/iteration.h"

namespace sluice::cuda {

struct ChainFormula {
  // One for each input of `expr`.
  struct Operand {
    enum class Kind : uint8_t {
      kStream,     // Like the matrix.
      kColumn,     // A value for each column.
      kBroadcast,  // By `nest`, over the matrix's elements in order.
      kRowSum,     // Of the result `term`.
    };

    Kind kind = Kind::kStream;
    Place place;
    LoopNest nest;
    size_t term = 0;
  };

  // One for each result of `expr`.
  struct Result {
    enum class Kind : uint8_t { kStream, kRowSum, kColumnSum };

    Kind kind = Kind::kStream;
    Place place;  // A row's sum may have none.
    // A column's sum may also go to these.
    Place copy;
    Place as_f64;
  };

  // A batch norm's vectors, which a kernel of its own works out first.
  struct Channels {
    ops::BatchNormAttrs attrs;
    double values = 0;
    Place moments, gamma, beta, sums, mean_share, variance_share;
    Place vectors;
  };

  // Nothing if no kernel can do the work of these links.
  static std::optional<ChainFormula> Of(const KernelSpec& spec);

  bool SumsRows() const;
  int64_t column_sums() const;
  int64_t vector_bytes() const;

  // If there is one, its result is operand 0, and `leader_inputs` are its own.
  std::optional<KernelSpec> leader;
  std::vector<Place> leader_inputs;
  bool keeps_product = false;  // As result 0.
  // Where only one link follows it, and all of that link's outputs have a place.
  std::optional<KernelSpec> follower;
  std::vector<Place> follower_inputs;
  std::vector<Place> follower_outputs;

  int64_t rows = 0;
  int64_t width = 0;
  Expr expr;
  std::vector<Operand> operands;
  std::vector<Result> results;
  std::vector<Channels> channels;
  std::vector<std::pair<Place, Place>> moments;  // Outputs: each matrix that has them taken, and they.
  // [parts, column sums, width]: each part's sums of its own rows.
  Place partials;
  // The kernels that the chain builds on have the workspace from here on.
  int64_t kept_bytes = 0;
};

// How a generated kernel's threads lie over the matrix. Each takes `slots` packs at a time: of one row if
// rows are summed, and otherwise of one column.
struct ChainGrid {
  ChainGrid(const ChainFormula& formula, bool wide);

  int lanes = 1;
  int across = 1;  // Threads along a row: a power of two.
  int slots = 1;
  int64_t tiles = 1;  // Blocks along a row.
  int64_t parts = 1;  // Blocks down a column.
};

}  // namespace sluice::cuda

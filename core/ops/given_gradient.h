// Marks round the nodes of a user's op that has a gradient of its own. Each is (x) -> x, and `op` is an index
// into Graph::given_gradients. They exist only until the backward pass does.
#pragma once

#include "core/graph/op.h"

namespace sluice::ops {

struct MarkAttrs {
  int64_t op = 0;
};

// On each of the op's inputs, in their order. It lives as long as the result's mark, read or not.
extern const OpDef kOpInput;
// On its result. For autodiff it also reads the marked inputs, and the gradient goes to them alone.
extern const OpDef kOpResult;
// A mark without attributes, through which no gradient flows.
extern const OpDef kDetach;

}  // namespace sluice::ops

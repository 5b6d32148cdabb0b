// The whole public API. These headers, and those that they include, are all that programs may rely on.
#pragma once

#include "job/builder.h"              // IWYU pragma: export
#include "job/chat.h"                 // IWYU pragma: export
#include "job/custom_op.h"            // IWYU pragma: export
#include "job/dlpack.h"               // IWYU pragma: export
#include "job/files/image_sheet.h"    // IWYU pragma: export
#include "job/files/safetensors.h"    // IWYU pragma: export
#include "job/generator.h"            // IWYU pragma: export
#include "job/grouped_matmul.h"       // IWYU pragma: export
#include "job/models/models.h"        // IWYU pragma: export
#include "job/models/transformers.h"  // IWYU pragma: export
#include "job/nn/experts.h"           // IWYU pragma: export
#include "job/nn/layers.h"            // IWYU pragma: export
#include "job/nn/losses.h"            // IWYU pragma: export
#include "job/nn/recurrent.h"         // IWYU pragma: export
#include "job/nn/sampling.h"          // IWYU pragma: export
#include "job/nn/transformer.h"       // IWYU pragma: export
#include "job/onnx/model.h"           // IWYU pragma: export
#include "job/ops.h"                  // IWYU pragma: export
#include "job/placement.h"            // IWYU pragma: export
#include "job/tokenizer.h"            // IWYU pragma: export
#include "job/trainer.h"              // IWYU pragma: export

// Reading a mapped file without keeping it resident. A page that was read counts as the process's memory
// until it is released, and can be read again afterwards.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "core/tensor.h"

namespace sluice {

// Gives `visit` a few MiB of rows at a time, or all of a scalar. If they are from InputFile::Map, it then
// releases them.
void VisitInPieces(const Tensor& tensor,
                   absl::FunctionRef<void(int64_t first_row, const Tensor& rows)> visit);

// Those of all files.
void ReleaseMappedPages();

}  // namespace sluice

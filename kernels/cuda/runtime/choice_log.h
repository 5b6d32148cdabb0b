// SLUICE_CUDA_LOG, a file that says how the libraries run each op, and what was refused.
#pragma once

#include <string_view>

#include "core/backend/kernel_spec.h"
#include "core/base/status.h"

namespace sluice::cuda {

// Refuses a file that cannot be written.
absl::Status CheckChoiceLog();

// Appends a line, if there is a log. It is in the file at once, so the last one tells what a crash was in.
void LogChoice(const KernelSpec& spec, std::string_view text);

}  // namespace sluice::cuda

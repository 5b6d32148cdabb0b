#pragma once

#include "absl/status/status.h"

namespace sluice {

// UCX opens its System V segments to the user's whole group, and has no setting for that. It makes more of
// them as a job runs, so changing their modes afterwards would leave a gap. This points its own calls of
// shmget, and nobody else's, at one that grants the owner alone. `ucc` is dlopen's handle.
absl::Status KeepUcxSegmentsPrivate(void* ucc);

}  // namespace sluice

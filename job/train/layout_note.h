// Keeps the planner's choice in a checkpoint's notes.
#pragma once

#include <optional>

#include "job/program.h"
#include "scheduler/options.h"

namespace sluice {

void AddLayoutToNotes(const Strategy& layout, Notes& notes);
std::optional<Strategy> LayoutInNotes(const Notes& notes);

}  // namespace sluice

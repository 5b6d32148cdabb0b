#include "job/train/layout_note.h"

#include <sstream>

#include "absl/strings/str_join.h"
#include "boost/pfr/core.hpp"

namespace sluice {
namespace {

// Strategy's fields in order, as numbers. The planner checks what it reads, so any other is only not kept.
constexpr char kLayoutNote[] = "layout";

}  // namespace

void AddLayoutToNotes(const Strategy& layout, Notes& notes) {
  std::vector<int> numbers;
  boost::pfr::for_each_field(layout, [&](auto field) { numbers.push_back(static_cast<int>(field)); });
  notes[kLayoutNote] = absl::StrJoin(numbers, " ");
}

std::optional<Strategy> LayoutInNotes(const Notes& notes) {
  if (!notes.contains(kLayoutNote)) return std::nullopt;
  std::istringstream numbers(notes.at(kLayoutNote));
  Strategy layout;
  boost::pfr::for_each_field(layout, [&]<typename T>(T& field) {
    int number = 0;
    numbers >> number;
    field = static_cast<T>(number);
  });
  return layout;
}

}  // namespace sluice

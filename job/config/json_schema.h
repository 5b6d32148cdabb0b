// job.proto as a JSON Schema, for editors.
#pragma once

#include <string>

namespace sluice {

// Draft 7. It accepts the short forms that the reader does, such as 8GiB, "5e-4" and a bare `sgd:`. It checks
// no range of a number that is written as text.
std::string JobJsonSchema();

}  // namespace sluice

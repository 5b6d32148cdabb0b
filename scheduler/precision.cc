#include "scheduler/precision.h"
namespace sluice {
std::string PrecisionNotice(Precision, const Target&) { return ""; }
// Not built.
void LowerPrecision(Graph&, const CompileOptions&) {}
}  // namespace sluice

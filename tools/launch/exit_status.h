// What the command, its ranks and the launcher exit with.
#pragma once

namespace sluice {

inline constexpr int kExitFailed = 1;
inline constexpr int kExitInvalid = 2;
// From a rank to the launcher, which exits with kExitFailed: a restart would only fail in the same way.
inline constexpr int kExitWouldRepeat = 65;
inline constexpr int kExitSignalBase = 128;

}  // namespace sluice

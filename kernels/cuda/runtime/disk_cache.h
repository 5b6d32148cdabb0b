// Keeps what is dear to make, such as compiled kernels, between runs and for all ranks of a host. Any thread
// or process may call these at any time. Neither fails: without the cache a job only starts more slowly.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sluice::cuda::disk_cache {

// `kind` names a folder in the user's cache. `key` is any text, which must hold all that the bytes depend on.
// A damaged entry counts as missing.
std::optional<std::string> Load(std::string_view kind, std::string_view key);

// Replaces the entry as a whole. Warns once for each cache that cannot be written.
void Store(std::string_view kind, std::string_view key, std::string_view bytes);

}  // namespace sluice::cuda::disk_cache

// The pieces of tar files, as POSIX and GNU tar's manual lay them out.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sluice {

inline constexpr size_t kTarBlock = 512;

// A ustar header. Sizes past eleven octal digits are in base 256.
std::string TarHeader(std::string_view name, int64_t size, char type = '0');
// With a header's bytes at `offset` replaced, and its checksum made right again.
std::string Patched(std::string tar, size_t offset, std::string_view bytes);
// A header, and the data in whole blocks.
std::string TarEntry(std::string_view name, std::string_view data, char type = '0');
// KEY.cls and KEY.jpg.
std::string TarSample(std::string_view key, int label, std::string_view image);
std::string PaxRecord(std::string_view key, std::string_view value);
std::string TarEnd();

}  // namespace sluice

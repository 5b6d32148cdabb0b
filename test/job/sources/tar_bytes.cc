#include "test/job/sources/tar_bytes.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace sluice {

std::string TarHeader(std::string_view name, int64_t size, char type) {
  std::string field = absl::StrFormat("%011o", size);
  if (field.size() > 11) {
    field.assign("\x80\0\0\0", 4);
    for (int shift = 56; shift >= 0; shift -= 8) field += static_cast<char>(size >> shift);
  }
  std::string header(kTarBlock, '\0');
  name.copy(header.data(), 100);
  header[156] = type;
  header.replace(257, 5, "ustar").replace(263, 2, "00");
  return Patched(header, 124, field);
}

std::string Patched(std::string tar, size_t offset, std::string_view bytes) {
  const size_t header = offset - offset % kTarBlock;
  tar.replace(offset, bytes.size(), bytes).replace(header + 148, 8, 8, ' ');
  int sum = 0;
  for (const char byte : tar.substr(header, kTarBlock)) sum += static_cast<uint8_t>(byte);
  tar.replace(header + 148, 7, absl::StrFormat("%06o%c", sum, '\0'));
  return tar;
}

std::string TarEntry(std::string_view name, std::string_view data, char type) {
  return absl::StrCat(TarHeader(name, std::ssize(data), type), data,
                      std::string(-data.size() % kTarBlock, '\0'));
}

std::string TarSample(std::string_view key, int label, std::string_view image) {
  return TarEntry(absl::StrCat(key, ".cls"), absl::StrCat(label)) +
         TarEntry(absl::StrCat(key, ".jpg"), image);
}

std::string PaxRecord(std::string_view key, std::string_view value) {
  const std::string rest = absl::StrCat(" ", key, "=", value, "\n");
  size_t length = rest.size();
  while (absl::StrCat(length, rest).size() != length) ++length;
  return absl::StrCat(length, rest);
}

std::string TarEnd() {
  std::string zeros(2 * kTarBlock, '\0');
  return zeros;
}

}  // namespace sluice

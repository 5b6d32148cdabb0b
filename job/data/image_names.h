// What the sources of images share: which names mean images, and how millions of names are kept.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// Room for 100 million uncompressed pixels of eight bytes.
inline constexpr int64_t kMaxImageFileBytes = int64_t{1} << 30;

// In any letter case, and without the dot.
bool IsImageExtension(std::string_view extension);
// Of images that are not taken as samples.
bool IsOtherImageExtension(std::string_view extension);
// Empty, or as downloads leave it: "jpg_large", "png?w=100".
bool IsDoubtfulExtension(std::string_view extension);
// ".jpg, .jpeg, ...", for messages.
std::string ImageExtensions();

// Hidden files and folders, and others that systems and tools leave about. `name` has no slash.
bool IsLitter(std::string_view name);

// A name costs its own bytes and nine more.
class NameList {
 public:
  int64_t size() const { return std::ssize(starts_); }
  std::string_view operator[](int64_t index) const { return &pool_[starts_[index]]; }

  void Add(std::string_view name);
  // By bytes, which for UTF-8 is by code points.
  void SortFrom(int64_t first);

 private:
  std::string pool_;  // Each name ends with a zero.
  std::vector<int64_t> starts_;
};

// Counts what is passed over for one reason, and keeps the least name as an example.
class Tally {
 public:
  explicit Tally(std::string_view what) : what_(what) {}

  void Add(std::string_view name, int64_t count = 1);
  void Add(const Tally& other);

  // "ignored WHAT: 3, such as NAME; ...", or empty if nothing was counted.
  static std::string Describe(std::span<const Tally> tallies);

 private:
  std::string_view what_;
  int64_t count_ = 0;
  std::string example_;
};

// Takes one more sample into a fingerprint.
uint64_t HashSample(uint64_t hash, std::string_view container, std::string_view name, int64_t label);

}  // namespace sluice

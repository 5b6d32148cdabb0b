// The targets for images, and for the shards that hold them.
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <random>
#include <set>

#include "absl/strings/str_replace.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/data/braces.h"
#include "job/data/image/decoder.h"
#include "job/data/image/mask.h"
#include "job/data/image/recipe.h"
#include "job/data/image_set.h"
#include "job/files/safetensors.h"
#include "test/fuzz/samples.h"
#include "test/fuzz/targets.h"
#include "test/job/sources/tar_bytes.h"

namespace sluice::fuzz {
namespace {

using image::Box;
using image::Decoded;
using image::kChannels;
using image::Size;

absl::Status ParseShard(const std::string& bytes) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ImageSet> set, OpenWebDataset(Overwrite("shard.tar", bytes)));
  std::string file;
  size_t blocks = 0;
  for (int64_t sample = 0; sample < set->size(); ++sample) {
    RETURN_IF_ERROR(MustWork(set->Read(sample, file)));
    if (set->Label(sample) < 0) return Failed(set->Name(sample), " has a negative class");
    blocks += 3 + (file.size() + kTarBlock - 1) / kTarBlock;  // With two headers and a class.
  }
  return blocks * kTarBlock < bytes.size() ? absl::OkStatus() : Failed("its samples overlap");
}

// Mostly keeps the blocks in their places, and the checksums right.
void MutateShard(Mutator& mutator, std::string& bytes) {
  if (bytes.size() < kTarBlock || mutator.Below(16) == 0) return mutator.Bytes(bytes);
  const size_t start = mutator.Below(bytes.size() / kTarBlock) * kTarBlock;
  if (mutator.Below(4) == 0) {
    const std::string& donor = mutator.AnyInput();
    const size_t from = mutator.Below(donor.size() / kTarBlock + 1) * kTarBlock;
    bytes.replace(start, mutator.Below(3) * kTarBlock, donor.substr(from, mutator.Below(3) * kTarBlock));
    return;
  }
  // A header's name, size, type, magic and prefix, by offset and size.
  constexpr std::pair<size_t, size_t> kFields[] = {{0, 100}, {124, 12}, {156, 1}, {257, 8}, {345, 155}};
  const bool header = bytes[start + 148] != '\0';
  const auto [offset, size] = kFields[header ? mutator.Below(std::size(kFields)) : 0];
  std::string field = bytes.substr(start + offset, size);
  field.erase(field.find_last_not_of('\0') + 1);
  mutator.Text(field);
  field.resize(size);
  bytes.replace(start + offset, size, field);
  if (header) bytes = Patched(bytes, start, "");
}

absl::Status ParsePattern(const std::string& bytes) {
  // Without a slash, no name leads out of the folder.
  const std::string pattern = "shards/" + absl::StrReplaceAll(bytes, {{"/", "_"}});
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ExpandBraces(pattern));
  ASSIGN_OR_RETURN(const std::unique_ptr<ImageSet> set, OpenWebDataset(pattern));
  std::set<int64_t> labels;
  for (int64_t sample = 0; sample < set->size(); ++sample) labels.insert(set->Label(sample));
  if (labels.size() == names.size() && set->size() == std::ssize(names)) return absl::OkStatus();
  return Failed("its ", names.size(), " shards give ", set->size(), " samples, ", labels.size(),
                " of them unlike");
}

// The choices follow from the file, so that the file alone replays a fault.
class ImageCheck {
 public:
  explicit ImageCheck(const std::string& file) : file_(file), random_(StableHash(file)) {
    options_ = {.exif_orientation = Below(2) == 0, .max_pixels = 1 << 16};
  }

  absl::Status Run() {
    image::Decoder decoder(options_);
    ASSIGN_OR_RETURN(const Size size, decoder.Open(file_));
    if (size.pixels() < 1 || size.pixels() > options_.max_pixels)
      return Failed("it has ", size.pixels(), " pixels");
    absl::Status whole = Decode(decoder, {0, 0, size.width, size.height}, 1);
    const int left = Below(size.width);
    const int top = Below(size.height);
    const Box box{left, top, 1 + Below(size.width - left), 1 + Below(size.height - top)};
    if (const absl::Status mask = image::DecodeMask(file_, size).status(); !absl::IsInvalidArgument(mask))
      RETURN_IF_ERROR(mask);
    // Damage may lie outside a part, but no part of a sound image may be refused.
    for (const absl::Status& part : {Decode(decoder, box, 1 + Below(9)), Prepare()}) {
      if (whole.ok() || !absl::IsInvalidArgument(part)) RETURN_IF_ERROR(MustWork(part));
    }
    return whole;
  }

 private:
  int Below(int end) { return static_cast<int>(random_() % end); }

  static absl::Status Decode(image::Decoder& decoder, Box box, int max_reduction) {
    ASSIGN_OR_RETURN(const Decoded part, decoder.Decode(box, max_reduction));
    const image::View& pixels = part.pixels;
    if (part.left < 0 || part.top < 0 || part.left + part.width > pixels.size.width ||
        part.top + part.height > pixels.size.height || part.width > box.width ||
        part.width * max_reduction < box.width || part.width * box.height != part.height * box.width) {
      return Failed("the box is not within the pixels, or not to scale");
    }
    // ASan checks the ends of what a resizer may read.
    const volatile uint8_t* first = pixels.data - Decoded::kSlack;
    const volatile uint8_t* last =
        pixels.row(pixels.size.height - 1) + pixels.size.width * kChannels + Decoded::kSlack - 1;
    [[maybe_unused]] const int ends = *first + *last;
    return absl::OkStatus();
  }

  // Twice, into buffers that differ in every byte.
  absl::Status Prepare() {
    constexpr int kLongest = 40;
    const image::Recipe recipe{.kind = static_cast<image::Recipe::Kind>(Below(4)),
                               .size = {1 + Below(kLongest), 1 + Below(kLongest)},
                               .resize = kLongest + Below(8),
                               .padding = Below(8),
                               .filter = static_cast<image::Filter>(Below(2)),
                               .decoding = options_};
    image::Preparer preparer(recipe);
    const uint64_t key = random_();
    std::vector<uint8_t> first(recipe.size.pixels() * kChannels, 0);
    std::vector<uint8_t> second(first.size(), UINT8_MAX);
    std::vector<float> values(first.size(), NAN);
    RETURN_IF_ERROR(preparer.Prepare(file_, key, first.data()).status());
    RETURN_IF_ERROR(MustWork(preparer.Prepare(file_, key, values.data())));
    RETURN_IF_ERROR(MustWork(preparer.Prepare(file_, key, second.data()).status()));
    if (first == second && std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      return absl::OkStatus();
    }
    return Failed("one key gives two results, or a value is not written");
  }

  const std::string& file_;
  std::mt19937_64 random_;
  image::DecodeOptions options_;
};

// libpng would refuse nearly every change to a chunk for its checksum.
void MutateImage(Mutator& mutator, std::string& bytes) {
  mutator.Bytes(bytes);
  if (!bytes.starts_with("\x89PNG")) return;
  constexpr size_t kFrame = 12;  // A length, a type and, after the data, a checksum.
  for (size_t at = 8; at + kFrame <= bytes.size();) {
    uint32_t length = 0;
    std::memcpy(&length, &bytes[at], sizeof(length));
    length = __builtin_bswap32(length);
    if (length > bytes.size() - at - kFrame) return;
    const uint32_t sum =
        __builtin_bswap32(crc32(0, reinterpret_cast<const Bytef*>(&bytes[at + 4]), length + 4));
    at += kFrame + length;
    std::memcpy(&bytes[at - sizeof(sum)], &sum, sizeof(sum));
  }
}

}  // namespace

Target TarTarget(const std::string& /*root*/) {
  const std::string label = TarEntry("d/a.cls", "12\n");
  const std::string pax = PaxRecord("path", "d/a.png") + PaxRecord("size", "5");
  return {.parse = ParseShard,
          .seeds = {TarSample("a", 1, "A") + TarEnd() + TarSample("b", 2, std::string(600, 'B')) + TarEnd(),
                    TarEntry("d/", "", '5') + label + Patched(TarEntry("a.jpg", "A"), 345, "d") + TarEnd(),
                    TarEntry("pax", pax, 'x') + TarEntry("cut", "image") + label + TarEnd(),
                    label + TarEntry("long", "d/a.webp", 'L') + TarEntry("cut", "A") +
                        TarEntry("b.json", "{}") + TarEnd()},
          .words = {".jpg", ".cls", ".", "/", "__a__/", "x", "g", "L", "K", "S", "1", "5", "\x80", "\x1f\x8b",
                    "77777777777", "GNU.sparse.size", "=", "\n"},
          .mutate = MutateShard,
          .max_input_bytes = 1 << 13};
}

Target BracesTarget(const std::string& /*root*/) {
  std::filesystem::create_directory("shards");
  for (int i = 0; i < 12; ++i) {
    Overwrite(absl::StrCat("shards/", i), TarSample("a", i, "A") + TarEnd());
    Overwrite(absl::StrCat("shards/0", i), TarSample("a", 100 + i, "A") + TarEnd());
  }
  return {.parse = ParsePattern,
          .seeds = {"7", "{0..3}", "{09..01..4}", "{1,2}", "{,0}{1,{4..5}}"},
          .words = {"{", "}", ",", "..", "{a..c}", "{0,1}", "{,}", "0", "1", "pipe:"},
          .mutate = &Mutator::Text,
          .max_allocation_bytes = 1 << 25};  // The records of as many shards as a pattern may name.
}

Target ImageTarget(const std::string& root) {
  Target target{
      .parse = [](const std::string& bytes) { return ImageCheck(bytes).Run(); },
      .words = {"\xff\xd8", "\xff\xd9", "\xff\xda", "\xff\xc2", "\xff\xd0", "\xff\xe1", "Exif", "IDAT",
                "IEND", "PLTE", "tRNS", "eXIf", "VP8 ", "VP8L", "VP8X", "ALPH", "ANMF", "EXIF"},
      .mutate = MutateImage};
  const Tensors samples = LoadSafetensors(root + "/test/job/decoding/expected.safetensors").value();
  for (const auto& [name, file] : samples) {
    // Those that must be refused have no pixels.
    if (name.ends_with("/file") && samples.contains(absl::StrReplaceAll(name, {{"/file", "/pixels"}}))) {
      target.seeds.emplace_back(static_cast<const char*>(file.data()), file.bytes());
    }
  }
  return target;
}

}  // namespace sluice::fuzz

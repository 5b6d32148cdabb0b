// The IDX format of MNIST and its kin: two zero bytes, a type, a rank, the sizes, and the elements, all
// big-endian.
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "job/data/column.h"
#include "job/io/file_system.h"
#include "job/io/stored_shape.h"

namespace sluice {
namespace {

// A file that zlib unpacks if it is gzipped.
class GzipReader {
 public:
  static absl::StatusOr<GzipReader> Open(const std::string& path) {
    ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, InputFile::Open(path));
    gzFile stream = gzdopen(dup(file->descriptor()), "rb");
    if (stream == nullptr) return Failed("cannot read ", path, ": too many open files");
    return GzipReader(path, file->size(), stream);
  }

  const std::string& path() const { return path_; }
  bool packed() const { return gzdirect(stream_.get()) == 0; }

  // Exact, unless the file is packed.
  int64_t MostBytesLeft() const {
    constexpr int64_t kBestDeflateRatio = 1032;
    return file_bytes_ * (packed() ? kBestDeflateRatio : 1) - gztell(stream_.get());
  }

  // Fewer bytes only at the end. Memory follows what the file holds, not what is asked.
  absl::StatusOr<std::vector<uint8_t>> Read(int64_t bytes) {
    constexpr int64_t kChunk = 1 << 20;
    std::vector<uint8_t> data;
    while (std::ssize(data) < bytes) {
      const int64_t done = std::ssize(data);
      const int64_t wanted = std::min(kChunk, bytes - done);
      data.resize(done + wanted);
      const int count = gzread(stream_.get(), data.data() + done, wanted);
      if (count < 0)
        return Invalid(path_, " is damaged: its gzip data does not unpack or fails its checksum");
      int error = Z_OK;
      gzerror(stream_.get(), &error);
      unfinished_ |= error == Z_BUF_ERROR;  // The next read forgets it.
      data.resize(done + count);
      if (count < wanted) break;
    }
    return data;
  }

  // Whether the gzip data stopped before its checksum.
  bool unfinished() const { return unfinished_; }

 private:
  GzipReader(std::string path, int64_t file_bytes, gzFile stream)
      : path_(std::move(path)), file_bytes_(file_bytes), stream_(stream, gzclose) {}

  std::string path_;
  int64_t file_bytes_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> stream_;
  bool unfinished_ = false;
};

struct IdxFile {
  GzipReader reader;  // At the first element.
  DType dtype;
  Shape shape;
};

absl::StatusOr<DType> ElementType(const std::string& path, uint8_t code) {
  constexpr std::pair<uint8_t, DType> kTypes[] = {
      {0x08, DType::kU8}, {0x0c, DType::kI32}, {0x0d, DType::kF32}, {0x0e, DType::kF64}};
  for (const auto& [known, dtype] : kTypes) {
    if (known == code) return dtype;
  }
  return Invalid(path, absl::StrFormat(" has the IDX type 0x%02x; only u8, i32, f32 and f64 are read", code));
}

absl::StatusOr<IdxFile> OpenIdx(const std::string& path) {
  constexpr int64_t kWord = 4;
  ASSIGN_OR_RETURN(GzipReader reader, GzipReader::Open(path));
  ASSIGN_OR_RETURN(const std::vector<uint8_t> magic, reader.Read(kWord));
  if (magic.size() < kWord) return Invalid(path, " is cut short: it ends inside its IDX header");
  if (magic[0] != 0 || magic[1] != 0 || magic[3] == 0) {
    return Invalid(path, " is not an IDX file, which begins with two zero bytes, a type and a rank");
  }
  ASSIGN_OR_RETURN(const DType dtype, ElementType(path, magic[2]));
  Shape shape(magic[3]);
  ASSIGN_OR_RETURN(const std::vector<uint8_t> sizes, reader.Read(kWord * std::ssize(shape)));
  if (sizes.size() < kWord * shape.size())
    return Invalid(path, " is cut short: it ends inside its IDX header");
  for (size_t i = 0; i < sizes.size(); ++i) shape[i / kWord] = shape[i / kWord] << 8 | sizes[i];
  RETURN_IF_ERROR(Annotate(path, CheckStoredShape(shape)));
  return IdxFile{std::move(reader), dtype, std::move(shape)};
}

// Held in memory, since gzip cannot seek.
class IdxColumn final : public Column {
 public:
  IdxColumn(IdxFile file, bool pixels)
      : Column(file.dtype, std::move(file.shape), pixels), reader_(std::move(file.reader)) {}

  absl::Status Load() override {
    const int64_t width = SizeOf(dtype());
    const int64_t bytes = ElementCount(shape()) * width;
    const std::string promise =
        absl::StrCat("its header promises ", samples(), " samples in ", bytes, " bytes");
    const auto cut_short = [&](const auto&... held) {
      return Invalid(reader_.path(), " is cut short: ", promise, ", but it holds ", held...);
    };
    if (const int64_t most = reader_.MostBytesLeft(); most < bytes) {
      return cut_short(reader_.packed() ? "at most " : "", most);
    }
    if (const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); bytes > memory) {
      return Invalid(reader_.path(), " is too large: ", promise,
                     ", but an IDX file is held in memory, of which this machine has ", memory, " bytes");
    }
    // Asking for one more makes zlib reach the checksum.
    ASSIGN_OR_RETURN(data_, reader_.Read(bytes + 1));
    if (std::ssize(data_) < bytes) return cut_short(data_.size());
    if (std::ssize(data_) > bytes) return Invalid(reader_.path(), " is too long: ", promise);
    if (reader_.unfinished()) return Invalid(reader_.path(), " is cut short: it lacks its gzip checksum");
    for (auto element = data_.begin(); width > 1 && element != data_.end(); element += width) {
      std::reverse(element, element + width);
    }
    return absl::OkStatus();
  }

  std::string_view held() const override {
    return {reinterpret_cast<const char*>(data_.data()), data_.size()};
  }

 private:
  absl::Status ReadBytes(int64_t offset, int64_t bytes, void* destination) const override {
    std::memcpy(destination, data_.data() + offset, bytes);
    return absl::OkStatus();
  }

  GzipReader reader_;
  std::vector<uint8_t> data_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Column>> OpenIdxImages(const std::string& path) {
  ASSIGN_OR_RETURN(IdxFile file, OpenIdx(path));
  if (file.shape.size() == 1) {
    return Invalid(path, " has the shape ", ToString(file.shape), ", which suits labels, not images");
  }
  if (file.shape.size() == 3) file.shape.insert(file.shape.begin() + 1, 1);
  const bool pixels = file.dtype == DType::kU8;
  return std::make_unique<IdxColumn>(std::move(file), pixels);
}

absl::StatusOr<std::unique_ptr<Column>> OpenIdxLabels(const std::string& path) {
  ASSIGN_OR_RETURN(IdxFile file, OpenIdx(path));
  if (file.shape.size() > 2) {
    return Invalid(path, " has the shape ", ToString(file.shape), ", which suits images, not labels");
  }
  return std::make_unique<IdxColumn>(std::move(file), /*pixels=*/false);
}

}  // namespace sluice

#include "job/io/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/base/status.h"

namespace sluice {
namespace {

std::error_code LastError() { return {errno, std::generic_category()}; }

absl::Status CannotRead(const std::string& path) {
  const std::error_code error = LastError();
  return Invalid("cannot read ", path, ": ", error.message());
}

absl::Status Outcome(std::string_view action, const std::string& path, std::error_code error) {
  return error ? Failed("cannot ", action, " ", path, ": ", error.message()) : absl::OkStatus();
}

class LocalFile final : public OutputFile {
 public:
  LocalFile(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  ~LocalFile() override { close(descriptor_); }

  absl::Status Append(std::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return Outcome("write", path_, LastError());
      if (written > 0) bytes.remove_prefix(written);
    }
    return absl::OkStatus();
  }

  absl::Status Seek(int64_t offset) override {
    return lseek(descriptor_, offset, SEEK_SET) >= 0 ? absl::OkStatus()
                                                     : Outcome("write", path_, LastError());
  }

  absl::Status Sync() override {
    // EINVAL: this kind of file system has nothing to sync.
    if (fsync(descriptor_) == 0 || errno == EINVAL) return absl::OkStatus();
    return Outcome("sync", path_, LastError());
  }

 private:
  std::string path_;
  int descriptor_;
};

class LocalFileSystem final : public FileSystem {
 public:
  absl::Status CreateFolder(const std::string& path) override {
    std::error_code error;
    std::filesystem::create_directories(path, error);
    return Outcome("create", path, error);
  }

  absl::StatusOr<std::unique_ptr<OutputFile>> CreateFile(const std::string& path) override {
    const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) return Outcome("create", path, LastError());
    return std::make_unique<LocalFile>(path, descriptor);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    if (rename(from.c_str(), to.c_str()) != 0) return Outcome("replace", to, LastError());
    // The new name survives a power cut only once its folder is synced.
    const std::string folder = PathBeside(to, ".");
    const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return Outcome("sync", folder, LastError());
    return LocalFile(folder, descriptor).Sync();
  }

  absl::Status Remove(const std::string& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    return Outcome("remove", path, error);
  }
};

FileStamp StampOf(const struct stat& about) {
  const auto nanoseconds = [](const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
  return {about.st_size, nanoseconds(about.st_mtim), nanoseconds(about.st_ctim)};
}

std::atomic<const ReservedForOutput*> reserved = nullptr;

}  // namespace

FileSystem& FileSystem::Local() {
  static auto* const files = new LocalFileSystem;
  return *files;
}

Replacement::Replacement(std::string path, FileSystem& files) : path_(std::move(path)), files_(files) {
  // Each writer has its own draft, since several ranks may save the same file at once.
  static std::atomic<int64_t> drafts = 0;
  draft_ = absl::StrCat(path_, ".", getpid(), "-", drafts++, ".tmp");
}

absl::StatusOr<std::unique_ptr<Replacement>> Replacement::Begin(const std::string& path, FileSystem& files) {
  std::error_code error;
  if (std::filesystem::is_other(path, error)) return Invalid(path, " is a pipe or device, not a file");
  std::unique_ptr<Replacement> replacement(new Replacement(path, files));
  // A killed process may have had our id.
  RETURN_IF_ERROR(replacement->Blame(files.Remove(replacement->draft_)));
  absl::StatusOr<std::unique_ptr<OutputFile>> file = files.CreateFile(replacement->draft_);
  RETURN_IF_ERROR(replacement->Blame(file.status()));
  replacement->file_ = *std::move(file);
  return replacement;
}

Replacement::~Replacement() {
  file_.reset();
  if (!committed_) files_.Remove(draft_).IgnoreError();
}

absl::Status Replacement::Commit() {
  RETURN_IF_ERROR(Blame(file_->Sync()));
  file_.reset();
  RETURN_IF_ERROR(Blame(files_.Rename(draft_, path_)));
  committed_ = true;
  return absl::OkStatus();
}

absl::Status Replacement::Blame(const absl::Status& status) const {
  return status.ok() ? status : Annotate("saving " + path_, status);
}

absl::Status ReplaceFile(const std::string& path, std::string_view text, FileSystem& files) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Replacement> file, Replacement::Begin(path, files));
  RETURN_IF_ERROR(file->Append(text));
  return file->Commit();
}

bool IsListed(const std::string& path) {
  std::error_code error;
  return exists(std::filesystem::symlink_status(path, error));
}

absl::StatusOr<std::unique_ptr<InputFile>> InputFile::Open(const std::string& path) {
  if (const ReservedForOutput* output = reserved) RETURN_IF_ERROR(output->CheckIsNot(path));
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return CannotRead(path);
  std::unique_ptr<InputFile> file(new InputFile(path, descriptor));
  struct stat about{};
  if (fstat(descriptor, &about) != 0) return CannotRead(path);
  if (!S_ISREG(about.st_mode)) {
    return Invalid(path, " is a ", S_ISDIR(about.st_mode) ? "folder" : "pipe or device", ", not a file");
  }
  file->stamp_ = StampOf(about);
  return file;
}

InputFile::~InputFile() { close(descriptor_); }

absl::Status InputFile::Read(int64_t offset, int64_t bytes, void* destination) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(destination) + done, bytes - done, offset + done);
    if (count == 0) return Invalid(path_, " was cut short while in use: it has no byte ", offset + done);
    if (count < 0 && errno != EINTR) return CannotRead(path_);
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<FileStamp> InputFile::Stamp() const {
  struct stat about{};
  if (fstat(descriptor_, &about) != 0) return CannotRead(path_);
  return StampOf(about);
}

absl::Status InputFile::CheckUnmodified() const {
  ASSIGN_OR_RETURN(const FileStamp now, Stamp());
  return now.modified == stamp_.modified ? absl::OkStatus() : ChangedInUse(path_);
}

absl::Status ChangedInUse(const std::string& name) {
  return WithCause({Cause::Kind::kChangedInUse},
                   Invalid(name, " changed while in use; a command's inputs must stay as they are"));
}

ReservedForOutput::ReservedForOutput(const std::string& path, std::string name)
    : path_(path), name_(std::move(name)) {
  reserved = this;
}

ReservedForOutput::~ReservedForOutput() { reserved = nullptr; }

absl::Status ReservedForOutput::CheckIsNot(const std::string& input) const {
  std::error_code error;
  if (!std::filesystem::equivalent(path_, input, error)) return absl::OkStatus();
  return Invalid(name_, " would replace ", input, ", which is one of the inputs; choose another file");
}

absl::StatusOr<std::string> InputFile::ReadAll(int64_t limit) const {
  if (size() > limit)
    return Invalid(path_, " has ", size(), " bytes; this kind of file may have at most ", limit);
  return ReadRange(0, size());
}

absl::StatusOr<std::string> InputFile::ReadRange(int64_t begin, int64_t end) const {
  std::string bytes(end - begin, '\0');
  RETURN_IF_ERROR(Read(begin, end - begin, bytes.data()));
  return bytes;
}

absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t limit) {
  ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, InputFile::Open(path));
  return file->ReadAll(limit);
}

std::string PathBeside(const std::string& file, const std::string& path) {
  const std::filesystem::path joined = std::filesystem::path(file).parent_path() / path;
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(joined, error);
  if (error) return joined;
  // Only the folder is resolved: a link keeps its own name, and its neighbours.
  const std::filesystem::path folder = std::filesystem::weakly_canonical(absolute.parent_path(), error);
  return error ? absolute : folder / absolute.filename();
}

}  // namespace sluice

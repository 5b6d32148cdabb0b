#include "job/checkpoint/saver.h"

#include <glog/logging.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "comm/control/peer_watch.h"
#include "core/base/status.h"
#include "job/checkpoint/archive.h"
#include "job/checkpoint/soundness.h"
#include "job/io/safetensors_file.h"
#include "job/ranks/cluster_state.h"

namespace sluice::checkpoint {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(20);
constexpr auto kGraceAfterFailure = std::chrono::seconds(2);
// Small enough to stay in the cache between its checksum and its write.
constexpr size_t kChunkBytes = size_t{1} << 20;

std::atomic<FileSystem*> test_files = nullptr;

}  // namespace

// Which rank writes which part.
struct Saver::Shares {
  struct Own {
    TensorType type;  // As the device keeps it.
    Initializer initializer;
    int64_t offset = 0;  // In the buffer.
  };

  Shares(const VariableStore& store, const JobCompiler& compiler, int own_rank) {
    std::vector<int64_t> loads(compiler.strategy().ranks());
    for (const auto& [name, variable] : compiler.variables()) {
      std::map<Region, int> writers;  // Of the ranks that have a part, the one with the least to write.
      for (int rank = 0; rank < std::ssize(loads); ++rank) {
        const std::optional<Region> region = compiler.RegionOf(name, rank);
        if (!region || ElementCount(ShapeOf(*region)) == 0) continue;
        int& writer = writers.try_emplace(*region, rank).first->second;
        if (loads[rank] < loads[writer]) writer = rank;
      }
      Manifest::Variable& listed = variables[name] = {variable.type};
      for (const auto& [region, rank] : writers) {
        if (own_rank == 0) listed.parts.push_back({rank, region});
        loads[rank] += ElementCount(ShapeOf(region)) * SizeOf(variable.type.dtype);
        if (rank != own_rank) continue;
        const Own& part = own[name] = {store.StoredType(name), variable.initializer, bytes};
        CHECK(part.type.shape == ShapeOf(region)) << name;
        bytes += RoundUp(part.type.bytes(), kBufferAlignment);
      }
    }
  }

  std::map<std::string, Manifest::Variable> variables;  // With their parts on rank 0 only.
  std::map<std::string, Own> own;
  int64_t bytes = 0;
};

// One save, from its copy on. It holds all that its thread uses, since a thread that is stuck in the file
// system is left behind.
class Saver::Writing {
 public:
  Writing(const Saver& saver, VariableStore& store, SaveOptions options, int64_t step, FileSystem& files)
      : cluster_(saver.cluster_),
        device_(saver.device_),
        store_(store),
        shares_(saver.shares_),
        buffer_(static_cast<char*>(saver.buffer_.get())),
        damaged_(saver.damaged_),
        options_(std::move(options)),
        step_(step),
        files_(files),
        archive_(saver.folder_, files, saver.kept_) {}

  std::string path() const { return archive_.PathOf(step_); }
  // For rank 0, once the thread has ended.
  bool published() const { return published_; }

  void Run() {
    pthread_setname_np(pthread_self(), "checkpoint");
    absl::Status status = Write();
    if (!status.ok() && status != cluster_.status()) status = Fail(status);
    // Only rank 0 knows that the draft is not being published.
    if (!status.ok() && cluster_.rank() == 0 && !abandoned_)
      files_.Remove(archive_.DraftOf(step_)).IgnoreError();
    const std::lock_guard lock(mutex_);
    result_ = status;
    ended_.notify_one();
  }

  // Nothing if the thread has to be left behind. The job has failed then.
  std::optional<absl::Status> Await(double timeout_seconds) {
    std::unique_lock lock(mutex_);
    RunningTime time;
    Seconds moved = time.Read();
    Seconds sound = moved;
    absl::Status stall;
    while (!ended_.wait_for(lock, kPollInterval, [&] { return result_.has_value(); })) {
      const Seconds now = time.Read();
      // A rank that others wait for watches its own progress.
      if (progressed_.exchange(false) || awaits_writers_) moved = now;
      if (cluster_.status().ok()) {
        sound = now;
        if (now - moved < Seconds(timeout_seconds)) continue;
        stall = Fail(
            absl::DeadlineExceededError(absl::StrCat("rank ", cluster_.rank(), " has been ", stage_.load(),
                                                     " for ", timeout_seconds, " s with no progress")));
      } else if (now - sound > kGraceAfterFailure) {
        abandoned_ = true;
        return std::nullopt;
      }
    }
    return stall.ok() ? result_ : stall;
  }

 private:
  absl::Status Fail(const absl::Status& cause) const {
    absl::Status status = Annotate("cannot save " + path(), cause);
    cluster_.Fail(status);
    return status;
  }

  void Enter(const char* stage) {
    stage_ = stage;
    progressed_ = true;
  }

  absl::StatusOr<std::vector<std::string>> Meet(const std::string& message) {
    if (abandoned_) return cluster_.status();
    // A rank alone finishes its save even if a later step has failed.
    if (cluster_.size() == 1) return std::vector{message};
    return StateOf(cluster_).peers->AllGatherOn(Peers::Channel::kSaves, message);
  }

  absl::Status Write() {
    ASSIGN_OR_RETURN(const std::string own_objection, CheckTensors());
    if (!own_objection.empty() && !options_.drop_if_not_finite) return Failed(own_objection);
    Enter("making the folder");
    if (cluster_.rank() == 0) {
      RETURN_IF_ERROR(CheckFolder());
      RETURN_IF_ERROR(archive_.Begin(step_));
    }
    Enter("waiting for all ranks to call Save");
    ASSIGN_OR_RETURN(const std::vector<std::string> objections, Meet(own_objection));
    for (const std::string& objection : objections) {
      if (objection.empty()) continue;
      if (cluster_.rank() == 0) {
        LOG(WARNING) << "did not save " << path() << ": " << objection;
        RETURN_IF_ERROR(files_.Remove(archive_.DraftOf(step_)));
      }
      return absl::OkStatus();
    }
    Enter("writing its file");
    ASSIGN_OR_RETURN(const std::string written, WriteFile());
    awaits_writers_ = true;
    ASSIGN_OR_RETURN(const std::vector<std::string> all, Meet(written));
    if (cluster_.rank() == 0) {
      awaits_writers_ = false;
      RETURN_IF_ERROR(Publish(all));
    }
    return Meet("").status();
  }

  absl::Status CheckFolder() {
    if (abandoned_) return cluster_.status();
    return options_.check_folder ? options_.check_folder() : absl::OkStatus();
  }

  // Row-major, once CheckTensors has passed it.
  absl::StatusOr<Tensor> Part(const std::string& name) {
    const Shares::Own& own = shares_->own.at(name);
    if (buffer_ != nullptr)
      return Tensor(own.type.dtype, own.type.shape, {std::shared_ptr<void>(), buffer_ + own.offset});
    const std::lock_guard lock(mutex_);
    if (abandoned_) return cluster_.status();
    RETURN_IF_ERROR(device_.AttachThread());
    return store_.Read(name);
  }

  // Makes the copies row-major where they lie. Gives a sentence if a part is not finite.
  absl::StatusOr<std::string> CheckTensors() {
    for (const auto& [name, own] : shares_->own) {
      Enter("checking its tensors");
      ASSIGN_OR_RETURN(const Tensor tensor, Part(name));
      if (HasDiverged(tensor, own.initializer))
        return name + " has values that are not finite; the earlier checkpoints are kept";
      if (buffer_ != nullptr && !own.type.SameOrderAs(Layout())) {
        const std::string stored(buffer_ + own.offset, own.type.bytes());
        Relayout(own.type, stored.data(), Layout(), tensor.data());
      }
    }
    return "";
  }

  // Gives the file's size and checksum, or "" if this rank has nothing to write.
  absl::StatusOr<std::string> WriteFile() {
    if (shares_->own.empty()) return "";
    Tensors shapes;
    for (const auto& [name, own] : shares_->own)
      shapes.emplace(name, Tensor(own.type.dtype, own.type.shape, {}));
    ASSIGN_OR_RETURN(const SafetensorsLayout layout, SafetensorsLayout::Of(shapes));
    // A network file system may not have shown rank 0's folder here yet.
    RETURN_IF_ERROR(files_.CreateFolder(archive_.DraftOf(step_)));
    ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> file,
                     files_.CreateFile(FilePath(archive_.DraftOf(step_), cluster_.rank())));
    size_t bytes = 0;
    absl::crc32c_t crc{0};
    const auto append = [&](std::string_view piece) {
      for (size_t done = 0; done < piece.size(); done += kChunkBytes) {
        const std::string_view chunk = piece.substr(done, kChunkBytes);
        crc = absl::ExtendCrc32c(crc, chunk);
        RETURN_IF_ERROR(file->Append(chunk));
        progressed_ = true;
      }
      bytes += piece.size();
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(append(layout.start));
    for (const std::string& name : layout.order) {
      ASSIGN_OR_RETURN(const Tensor part, Part(name));
      RETURN_IF_ERROR(append({static_cast<const char*>(part.data()), static_cast<size_t>(part.bytes())}));
    }
    Enter("syncing its file");
    RETURN_IF_ERROR(file->Sync());
    return absl::StrCat(bytes, " ", static_cast<uint32_t>(crc));
  }

  absl::Status Publish(const std::vector<std::string>& written) {
    Enter("publishing it");
    Manifest manifest{.step = step_, .notes = options_.notes, .variables = shares_->variables};
    for (int rank = 0; rank < std::ssize(written); ++rank) {
      const std::pair<std::string_view, std::string_view> words = absl::StrSplit(written[rank], ' ');
      Manifest::File file;
      if (absl::SimpleAtoi(words.first, &file.bytes) && absl::SimpleAtoi(words.second, &file.crc))
        manifest.files[rank] = file;
    }
    const std::string draft = archive_.DraftOf(step_);
    RETURN_IF_ERROR(WriteManifest(draft, manifest, files_));
    RETURN_IF_ERROR(Annotate("all ranks must share the folder", CheckSizes(draft, manifest)));
    RETURN_IF_ERROR(CheckFolder());
    RETURN_IF_ERROR(archive_.Publish(step_));
    published_ = true;
    {
      // Once the thread is left behind, what the callback refers to may be gone.
      const std::lock_guard lock(mutex_);
      if (abandoned_) return cluster_.status();
      if (options_.saved) options_.saved(path());
    }
    Enter("removing older checkpoints");
    RETURN_IF_ERROR(CheckFolder());
    // One too many is no reason to stop training.
    const absl::Status pruned = archive_.Prune(step_, options_.keep, damaged_);
    LOG_IF(WARNING, !pruned.ok()) << pruned.message();
    return absl::OkStatus();
  }

  const Cluster cluster_;
  // These two only until the thread is left behind.
  Device& device_;
  VariableStore& store_;
  const std::shared_ptr<const Shares> shares_;
  char* const buffer_;  // Null if the tensors come from the store.
  const std::set<std::string> damaged_;
  const SaveOptions options_;
  const int64_t step_;
  FileSystem& files_;
  const Archive archive_;

  bool published_ = false;
  std::atomic<const char*> stage_ = "starting";
  std::atomic<bool> progressed_ = false;
  std::atomic<bool> awaits_writers_ = false;
  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::optional<absl::Status> result_;
};

Saver::Saver(Cluster cluster, Device& device, double timeout_seconds)
    : cluster_(std::move(cluster)),
      device_(device),
      timeout_seconds_(timeout_seconds),
      available_bytes_(device.AvailableBytes()) {}

Saver::~Saver() {
  const bool known = !failure_.ok();
  const absl::Status status = Wait();
  LOG_IF(ERROR, !status.ok() && !known) << status.message();  // Nobody else would learn of it.
  device_.AttachThread().IgnoreError();                       // For freeing the buffer.
}

void Saver::WriteThrough(FileSystem& files) { test_files = &files; }

absl::Status Saver::Start(VariableStore& store, const JobCompiler& compiler, const std::string& folder,
                          const SaveOptions& options) {
  RETURN_IF_ERROR(device_.AttachThread());
  // A new plan may have added variables.
  if (shares_ == nullptr || shares_->variables.size() != compiler.variables().size()) {
    shares_ = std::make_shared<Shares>(store, compiler, cluster_.rank());
    buffer_.reset();
  }
  if (!compiler.RoomForCopy(available_bytes_)) {
    buffer_.reset();
  } else {
    if (buffer_ == nullptr) {
      ASSIGN_OR_RETURN(buffer_, device_.Allocate(shares_->bytes, MemoryKind::kHost));
    }
    std::vector<std::pair<std::string, void*>> copies;
    copies.reserve(shares_->own.size());
    for (const auto& [name, own] : shares_->own)
      copies.emplace_back(name, static_cast<char*>(buffer_.get()) + own.offset);
    RETURN_IF_ERROR(store.CopyOut(copies));
  }
  ASSIGN_OR_RETURN(const Tensor step, store.Read(kStepVariable));

  if (std::exchange(folder_, folder) != folder) kept_ = std::make_shared<Archive::Kept>();
  FileSystem* files = test_files;
  writing_ = std::make_shared<Writing>(*this, store, options, step.values<int64_t>()[0],
                                       files != nullptr ? *files : FileSystem::Local());
  writer_ = std::thread(&Writing::Run, writing_);
  // The next Wait tells how it went, as it does for a save in the background.
  if (buffer_ == nullptr && !shares_->own.empty()) Wait().IgnoreError();
  return absl::OkStatus();
}

absl::Status Saver::Wait() {
  if (writing_ == nullptr) return failure_;
  if (const std::optional<absl::Status> result = writing_->Await(timeout_seconds_)) {
    writer_.join();
    failure_ = *result;
    if (writing_->published()) damaged_.erase(writing_->path());
  } else {
    writer_.detach();
    std::ignore = buffer_.release();  // The thread may yet read it.
    failure_ = cluster_.status();
  }
  writing_.reset();
  return failure_;
}

}  // namespace sluice::checkpoint

#include "comm/control/rendezvous.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "glog/logging.h"

namespace sluice {
namespace {

using Clock = Deadline::clock;
using std::chrono::milliseconds;

constexpr std::string_view kProtocol = "sluice 5\n";
constexpr size_t kProofBytes = 32;
constexpr size_t kMaxNameBytes = 255;

// Not the very next ports, which people give to their next jobs' launchers.
constexpr int kSparePortOffset = 211;
constexpr int kSparePorts = 16;

// Beyond the job's own ranks. A rank that is pushed out by a flood of strangers calls again.
constexpr size_t kMaxStrangers = 64;
constexpr int kMaxAcceptsAtOnce = 16;
constexpr auto kHandshakeTime = std::chrono::seconds(5);
constexpr auto kShortestPause = milliseconds(10);
constexpr auto kLongestPause = milliseconds(500);
// For a look at the system's tables, beside the sockets.
constexpr int kSpareDescriptors = 2;

std::string NewNonce() {
  std::string bytes(16, '\0');
  PCHECK(getentropy(bytes.data(), bytes.size()) == 0);
  return absl::BytesToHexString(bytes);
}

// `role` keeps one side's proof from serving as the other's. The port tells apart jobs without a token.
std::string Proof(const RankEnvironment& environment, std::string_view role, std::string_view subject) {
  const std::string text = absl::StrCat(role, "\n", environment.master_port, "\n", subject);
  std::string proof(kProofBytes, '\0');
  // ThreadSanitizer cannot see how OpenSSL's threads share its tables.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const bool made = HMAC(EVP_sha256(), environment.token.data(), static_cast<int>(environment.token.size()),
                         reinterpret_cast<const uint8_t*>(text.data()), text.size(),
                         reinterpret_cast<uint8_t*>(proof.data()), nullptr) != nullptr;
  return made ? proof : "";
}

std::string CallerProof(const RankEnvironment& environment, std::string_view nonce, std::string_view hello) {
  return Proof(environment, "caller", absl::StrCat(nonce, "\n", hello));
}

std::string RankZeroProof(const RankEnvironment& environment, std::string_view nonce) {
  return Proof(environment, "rank 0", nonce);
}

bool SameProof(std::string_view a, std::string_view b) {
  return a.size() == kProofBytes && b.size() == kProofBytes &&
         CRYPTO_memcmp(a.data(), b.data(), kProofBytes) == 0;
}

std::string OneLine(const std::string& name) {
  return name.substr(0, std::min(name.find('\n'), kMaxNameBytes));
}

CoreSet AllowedCores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return ~CoreSet();
  CoreSet cores;
  for (size_t core = 0; core < cores.size(); ++core) cores[core] = CPU_ISSET(core, &allowed);
  return cores;
}

// Where the token is no secret, only this keeps the host's other users out. None if it cannot be told now.
std::optional<bool> IsOwnUser(const RankEnvironment& environment, const Connection& connection) {
  if (!environment.token_is_public || environment.spans_hosts()) return true;
  const std::optional<uid_t> user = UserAtOtherEnd(connection.socket());
  return user ? std::optional(*user == geteuid()) : std::nullopt;
}

absl::Status RequireSockets(const RankEnvironment& environment, size_t count) {
  return Annotate(absl::StrCat("rank ", environment.rank, " cannot meet the other ranks"),
                  RequireFreeDescriptors(static_cast<int>(count) + kSpareDescriptors));
}

std::string MeetingHost(const RankEnvironment& environment) {
  return environment.spans_hosts() ? environment.master_addr : "127.0.0.1";
}

std::string DescribePorts(const std::vector<int>& ports) {
  return ports.size() == 1 ? absl::StrCat("port ", ports[0])
                           : absl::StrCat("ports ", ports.front(), " to ", ports.back());
}

// Keeps trying one address and port. It says nothing until it has heard this protocol's challenge.
class Call {
 public:
  enum class State : uint8_t { kDialling, kIntroduced, kWelcomed, kRefused };

  Call(const Address& address, int port, Deadline first_try)
      : address_(address), port_(port), next_try_(first_try) {}

  const Address& address() const { return address_; }
  State state() const { return state_; }
  Connection& connection() { return connection_; }

  void Progress(const RankEnvironment& environment, const Hello& hello) {
    // Once rank 0 may have counted this rank in, hanging up would fail the job.
    const bool stuck = state_ == State::kDialling && Clock::now() > next_try_ + kHandshakeTime;
    if (connection_.open() ? stuck : Clock::now() >= next_try_) {
      connection_ = Connection(StartConnecting(address_, port_));
      state_ = State::kDialling;
      next_try_ = Clock::now() + pause_;
      pause_ = std::min(pause_ + pause_ / 4, kLongestPause);
    }
    connection_.Flush();
    const std::optional<Frame> frame = connection_.Receive(kMaxHandshakeBytes);
    if (!frame) return;
    std::string_view payload = frame->payload;
    if (state_ == State::kIntroduced) {
      const bool proved =
          frame->type == Frame::Type::kWelcome && SameProof(payload, RankZeroProof(environment, hello.nonce));
      state_ = proved ? State::kWelcomed : State::kRefused;
      if (proved) return;
    } else if (frame->type == Frame::Type::kChallenge && absl::ConsumePrefix(&payload, kProtocol)) {
      const std::optional<bool> own = IsOwnUser(environment, connection_);
      if (own == true) {
        const std::string text = Encode(hello);
        connection_.Send({Frame::Type::kHello, hello.rank, CallerProof(environment, payload, text) + text});
        state_ = State::kIntroduced;
        return;
      }
      if (own == false) state_ = State::kRefused;
    }
    connection_ = Connection();
  }

 private:
  Address address_;
  int port_;
  Deadline next_try_;
  milliseconds pause_ = kShortestPause;
  Connection connection_;
  State state_ = State::kDialling;
};

// Calls all of a host's addresses and ports at once, so that none that stays silent holds up the others. It
// keeps looking the name up: a scheduler may publish it late, and a restarted pod's at first with its old
// address.
class Dialler {
 public:
  Dialler(std::string host, std::vector<int> ports) : host_(std::move(host)), ports_(std::move(ports)) {}

  std::vector<Call>& calls() { return calls_; }
  // Why there are no calls.
  const absl::Status& name_error() const { return name_error_; }

  absl::Status FollowName(const RankEnvironment& environment) {
    if (!answer_.valid() && Clock::now() >= next_look_up_) answer_ = StartResolving(host_);
    if (!answer_.valid() || answer_.wait_for(milliseconds(0)) != std::future_status::ready)
      return absl::OkStatus();
    const Addresses addresses = answer_.get();
    next_look_up_ = Clock::now() + kLongestPause;
    if (!addresses.ok()) {
      name_error_ = addresses.status();
      return absl::OkStatus();
    }
    std::set<std::string> uncalled;
    for (const Address& address : *addresses) uncalled.insert(address.Numeric());
    std::erase_if(calls_, [&](const Call& call) {
      return call.state() != Call::State::kIntroduced && !uncalled.contains(call.address().Numeric());
    });
    for (const Call& call : calls_) uncalled.erase(call.address().Numeric());
    RETURN_IF_ERROR(RequireSockets(environment, uncalled.size() * ports_.size()));
    for (const int port : ports_) {
      for (const Address& address : *addresses) {
        if (uncalled.contains(address.Numeric()))
          calls_.emplace_back(address, port, Clock::now() + std::ssize(calls_) * kShortestPause);
      }
    }
    return absl::OkStatus();
  }

 private:
  std::string host_;
  std::vector<int> ports_;
  std::future<Addresses> answer_;
  Deadline next_look_up_;
  absl::Status name_error_ = Failed("no name server answered");
  std::vector<Call> calls_;
};

}  // namespace

std::vector<int> MeetingPorts(const RankEnvironment& environment) {
  if (!environment.master_port_is_taken) return {environment.master_port};
  const bool fits_above = environment.master_port + kSparePortOffset + kSparePorts - 1 <= UINT16_MAX;
  int next = environment.master_port + (fits_above ? kSparePortOffset : -kSparePortOffset);
  std::vector<int> ports(kSparePorts);
  for (int& port : ports) port = next++;
  return ports;
}

Hello HelloOf(const RankEnvironment& environment) {
  std::array<char, kMaxNameBytes + 1> host{};
  gethostname(host.data(), kMaxNameBytes);
  // Containers may share a name and not a network.
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  const std::string node =
      environment.node.empty() ? absl::StrCat(network.st_ino, "@", host.data()) : environment.node;
  return {environment.rank,     environment.size, environment.attempt, NewNonce(),
          OneLine(host.data()), OneLine(node),    AllowedCores()};
}

std::string WithinJoinTimeout(const RankEnvironment& environment) {
  return absl::StrCat("within ", std::chrono::duration<double>(environment.join_timeout).count(),
                      " s (SLUICE_JOIN_TIMEOUT)");
}

absl::StatusOr<Connection> CallRankZero(const RankEnvironment& environment) {
  const Deadline deadline = Clock::now() + environment.join_timeout;
  const std::string host = MeetingHost(environment);
  const std::vector<int> ports = MeetingPorts(environment);
  Dialler dialler(host, ports);
  const Hello hello = HelloOf(environment);
  constexpr std::string_view kForeign =
      " belongs to another job: its SLUICE_JOB_TOKEN, MASTER_PORT or user differs";
  std::string refusal;
  while (Clock::now() < deadline) {
    RETURN_IF_ERROR(dialler.FollowName(environment));
    std::vector<pollfd> interests;
    for (Call& call : dialler.calls()) {
      call.Progress(environment, hello);
      if (call.state() == Call::State::kWelcomed) return std::move(call.connection());
      if (call.state() == Call::State::kRefused) {
        if (ports.size() == 1) return Invalid(DescribePorts(ports), " at ", host, kForeign);
        refusal = absl::StrCat("; a rank 0 that did answer", kForeign);
      }
      interests.push_back(call.connection().interest());
    }
    WaitFor(interests, std::min(deadline, Clock::now() + kShortestPause));
  }
  if (dialler.calls().empty()) {
    return Invalid("MASTER_ADDR is \"", host, "\", which got no address ", WithinJoinTimeout(environment),
                   ": ", dialler.name_error().message());
  }
  return Failed("rank ", environment.rank, " could not join: rank 0 did not answer on ", DescribePorts(ports),
                " at ", host, " ", WithinJoinTimeout(environment), refusal);
}

absl::StatusOr<Reception> Reception::Open(const RankEnvironment& environment) {
  RETURN_IF_ERROR(RequireSockets(environment, environment.size));
  if (Descriptor shared = ShareListener(environment.listen_fd, environment.master_port); shared.valid())
    return Reception(environment, std::move(shared));
  const std::vector<int> ports = MeetingPorts(environment);
  absl::Status refusal;
  for (const int port : ports) {
    absl::StatusOr<Descriptor> listener = Listen(MeetingHost(environment), port);
    if (listener.ok()) return Reception(environment, *std::move(listener));
    refusal = listener.status();
  }
  return Invalid("MASTER_PORT is ", environment.master_port, ", and rank 0 cannot listen on ",
                 DescribePorts(ports), ": ", refusal.message());
}

void Reception::AddInterests(std::vector<pollfd>& interests) const {
  interests.push_back({listener_.get(), POLLIN});
  for (const Stranger& stranger : strangers_) interests.push_back(stranger.connection.interest());
}

std::vector<Reception::Guest> Reception::Progress() {
  std::vector<Guest> guests;
  for (auto& [connection, nonce, deadline] : strangers_) {
    connection.Flush();
    const std::optional<Frame> frame = connection.Receive(kMaxHandshakeBytes);
    if (!frame && Clock::now() < deadline) continue;
    Connection caller = std::exchange(connection, {});
    if (!frame || frame->type != Frame::Type::kHello || frame->payload.size() < kProofBytes) continue;
    const std::string_view proof = std::string_view(frame->payload).substr(0, kProofBytes);
    const std::string_view text = std::string_view(frame->payload).substr(kProofBytes);
    if (!SameProof(proof, CallerProof(environment_, nonce, text))) {
      caller.Send({Frame::Type::kRefusal, 0});
    } else if (std::optional<Hello> hello = ParseHello(text);
               hello && IsOwnUser(environment_, caller) == true) {
      guests.push_back({std::move(caller), *std::move(hello)});
    }
  }
  std::erase_if(strangers_, [](const Stranger& stranger) { return !stranger.connection.open(); });

  for (int accepted = 0; accepted < kMaxAcceptsAtOnce; ++accepted) {
    Descriptor socket = Accept(listener_);
    if (!socket.valid()) break;
    if (strangers_.size() >= kMaxStrangers + environment_.size) strangers_.pop_front();
    Stranger& stranger =
        strangers_.emplace_back(Connection(std::move(socket)), NewNonce(), Clock::now() + kHandshakeTime);
    stranger.connection.Send({Frame::Type::kChallenge, 0, absl::StrCat(kProtocol, stranger.nonce)});
  }
  return guests;
}

void Reception::ListenOnlyAt(const std::string& address) {
  if (LocalAddress(listener_) == address) return;
  const int port = LocalPort(listener_.get());
  listener_ = Descriptor();
  // The job can do without: those who call from now on are only told why they cannot join.
  listener_ = Listen(address, port).value_or(Descriptor());
}

void Reception::Welcome(Guest& guest) const {
  guest.connection.Send({Frame::Type::kWelcome, 0, RankZeroProof(environment_, guest.hello.nonce)});
}

}  // namespace sluice

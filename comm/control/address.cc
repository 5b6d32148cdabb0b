#include "comm/control/address.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <memory>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"

namespace sluice {
namespace {

sockaddr* Generic(Address& address) { return reinterpret_cast<sockaddr*>(&address.storage); }

// Both families keep the port in the same place.
char* PortBytes(Address& address) { return Generic(address)->sa_data; }

void SetPort(Address& address, int port) {
  const in_port_t bytes = htons(port);
  std::memcpy(PortBytes(address), &bytes, sizeof bytes);
}

void SetOption(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Neither a job that has just ended nor a caller's own socket may keep a port busy.
Descriptor NewSocket(const Address& address) {
  Descriptor made(socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (made.valid()) SetOption(made, SOL_SOCKET, SO_REUSEADDR, 1);
  return made;
}

Addresses LookUp(const std::string& host, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0)
    return Failed(gai_strerror(error));
  std::vector<Address> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Address& address = addresses.emplace_back();
    address.length = entry->ai_addrlen;
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

Addresses ParseNumeric(const std::string& host) {
  if (host == "localhost") return ParseNumeric("127.0.0.1");
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  return LookUp(bracketed ? host.substr(1, host.size() - 2) : host, AI_NUMERICHOST);
}

absl::StatusOr<Descriptor> ListenOn(Address address, int port) {
  Descriptor listener = NewSocket(address);
  if (listener.valid() && address.storage.ss_family == AF_INET6)
    SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  SetPort(address, port);
  if (listener.valid() && bind(listener.get(), Generic(address), address.length) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  const bool elsewhere = errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT;
  return absl::Status(elsewhere ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
                      std::strerror(errno));
}

// As /proc/net/tcp writes it.
std::string KernelsSpelling(const sockaddr_in& end) {
  return absl::StrFormat("%08X:%04X", end.sin_addr.s_addr, ntohs(end.sin_port));
}

}  // namespace

std::string Address::Numeric() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&storage), length, text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  // A socket that takes both families shows IPv4's addresses with this in front.
  return std::string(absl::StripPrefix(text.data(), "::ffff:"));
}

std::future<Addresses> StartResolving(const std::string& host) {
  const Addresses numeric = ParseNumeric(host);
  std::packaged_task<Addresses()> look_up([=] { return numeric.ok() ? numeric : LookUp(host, 0); });
  std::future<Addresses> answer = look_up.get_future();
  if (numeric.ok()) {
    look_up();
  } else {
    std::thread(std::move(look_up)).detach();
  }
  return answer;
}

absl::StatusOr<Descriptor> Listen(const std::string& host, int port) {
  absl::StatusOr<Descriptor> listener;
  for (const std::string& choice : {host, std::string("::"), std::string("0.0.0.0")}) {
    const Addresses numeric = ParseNumeric(choice);
    if (!numeric.ok()) continue;
    listener = ListenOn(numeric->front(), port);
    if (!absl::IsNotFound(listener.status()) || IsLoopback(numeric->front().Numeric())) break;
  }
  return listener;
}

Descriptor ShareListener(int fd, int port) {
  if (LocalPort(fd) != port) return Descriptor();
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  fcntl(fd, F_SETFL, O_NONBLOCK);
  return Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

Descriptor Accept(const Descriptor& listener) {
  Descriptor accepted(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (accepted.valid()) SetOption(accepted, IPPROTO_TCP, TCP_NODELAY, 1);
  return accepted;
}

Descriptor StartConnecting(Address address, int port) {
  Descriptor client = NewSocket(address);
  SetOption(client, IPPROTO_TCP, TCP_NODELAY, 1);
  SetPort(address, port);
  const bool started = connect(client.get(), Generic(address), address.length) == 0 || errno == EINPROGRESS;
  // While nobody listens, the kernel may give the client that very port, and connect it to itself.
  return started && LocalPort(client.get()) != port ? std::move(client) : Descriptor();
}

std::string LocalAddress(const Descriptor& socket) {
  Address address;
  getsockname(socket.get(), Generic(address), &address.length);
  return address.Numeric();
}

int LocalPort(int fd) {
  Address address;
  if (getsockname(fd, Generic(address), &address.length) != 0) return -1;
  const int family = address.storage.ss_family;
  in_port_t bytes = 0;
  std::memcpy(&bytes, PortBytes(address), sizeof bytes);
  return family == AF_INET || family == AF_INET6 ? ntohs(bytes) : -1;
}

bool IsLoopback(const std::string& numeric) { return numeric.starts_with("127.") || numeric == "::1"; }

absl::StatusOr<std::string> InterfaceOf(const std::string& numeric) {
  if (IsLoopback(numeric)) return "lo";
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return Failed("cannot list the network interfaces: ", std::strerror(errno));
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    Address address;
    address.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&address.storage, entry->ifa_addr, address.length);
    // A further address may have a label, as in "eth0:1".
    if (address.Numeric() == numeric) return std::string(entry->ifa_name, std::strcspn(entry->ifa_name, ":"));
  }
  return Failed("no network interface has the address ", numeric);
}

std::optional<uid_t> UserAtOtherEnd(const Descriptor& socket) {
  sockaddr_in near{};
  sockaddr_in far{};
  socklen_t length = sizeof near;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&near), &length);
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&far), &length);
  constexpr size_t kUserColumn = 7;
  const std::string established = absl::StrCat(" ", KernelsSpelling(far), " ", KernelsSpelling(near), " 01 ");
  std::ifstream sockets("/proc/net/tcp");
  for (std::string line; std::getline(sockets, line);) {
    if (line.find(established) == std::string::npos) continue;
    const std::vector<std::string_view> columns = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (uid_t user = 0; columns.size() > kUserColumn && absl::SimpleAtoi(columns[kUserColumn], &user))
      return user;
  }
  return std::nullopt;
}

}  // namespace sluice

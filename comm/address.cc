#include "comm/address.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <future>
#include <thread>

#include "core/status.h"

namespace sluice {
namespace {

using Addresses = absl::StatusOr<std::vector<Address>>;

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

int LocalPort(int fd) {
  Address address;
  if (getsockname(fd, Generic(address), &address.length) != 0) return -1;
  const int family = address.storage.ss_family;
  in_port_t bytes = 0;
  std::memcpy(&bytes, PortBytes(address), sizeof bytes);
  return family == AF_INET || family == AF_INET6 ? ntohs(bytes) : -1;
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

bool IsLoopback(const Address& address) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&address.storage), address.length, text.data(), text.size(),
              nullptr, 0, NI_NUMERICHOST);
  const std::string_view name = text.data();
  return name.starts_with("127.") || name == "::1";
}

}  // namespace

Descriptor::~Descriptor() {
  if (valid()) close(fd_);
}

Addresses Resolve(const std::string& host, Deadline deadline) {
  if (Addresses numeric = ParseNumeric(host); numeric.ok()) return numeric;
  // The resolver takes no deadline, so it may have to be left behind.
  std::packaged_task<Addresses()> look_up([host] { return LookUp(host, 0); });
  std::future<Addresses> answer = look_up.get_future();
  std::thread resolver(std::move(look_up));
  if (answer.wait_until(deadline) != std::future_status::ready) {
    resolver.detach();
    return Failed("no name server answered");
  }
  resolver.join();
  return answer.get();
}

absl::StatusOr<Descriptor> Listen(const std::string& host, int port) {
  const Addresses numeric = ParseNumeric(host);
  const bool loopback = numeric.ok() && IsLoopback(numeric->front());
  Address address = loopback ? numeric->front() : ParseNumeric("::")->front();
  Descriptor listener = NewSocket(address);
  if (!loopback && listener.valid()) {
    SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else if (!loopback) {
    address = ParseNumeric("0.0.0.0")->front();
    listener = NewSocket(address);
  }
  SetPort(address, port);
  if (!listener.valid() || bind(listener.get(), Generic(address), address.length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return Invalid(std::strerror(errno));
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

}  // namespace sluice

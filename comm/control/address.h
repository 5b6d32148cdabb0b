// TCP sockets, over IPv4 or IPv6. None of them blocks.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <chrono>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/control/descriptor.h"

namespace sluice {

using Deadline = std::chrono::steady_clock::time_point;

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  // Without the port.
  std::string Numeric() const;
};

// Of a name or a numeric address; at least one. A name's are looked up on another thread, which is not waited
// for when the future is dropped.
using Addresses = absl::StatusOr<std::vector<Address>>;
std::future<Addresses> StartResolving(const std::string& host);

// On `host` if that is a numeric address of this machine, and otherwise on all of them: a name may mean
// another address here than it does elsewhere. An error holds only the system's reason.
absl::StatusOr<Descriptor> Listen(const std::string& host, int port);
// Not valid unless `fd` is bound to the port. The original stays open, so that the port is still ours when
// the ranks meet a second time.
Descriptor ShareListener(int fd, int port);
// Not valid if nobody is waiting.
Descriptor Accept(const Descriptor& listener);
// If the connection fails, this is not valid or its first read fails.
Descriptor StartConnecting(Address address, int port);

// Where a socket is bound.
std::string LocalAddress(const Descriptor& socket);
int LocalPort(int fd);
bool IsLoopback(const std::string& numeric);
// The name of the network interface that has this address.
absl::StatusOr<std::string> InterfaceOf(const std::string& numeric);
// Of a connection over IPv4's loopback, once that end has been accepted. The kernel's list may miss it.
std::optional<uid_t> UserAtOtherEnd(const Descriptor& socket);

}  // namespace sluice

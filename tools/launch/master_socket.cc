#include "tools/launch/master_socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/base/status.h"

namespace sluice {

absl::StatusOr<MasterSocket> OpenMasterSocket(int port) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return Failed("cannot create a socket: ", std::strerror(errno));
  // The connections of a job that has just ended must not keep the port busy.
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  sockaddr_in address = {
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  if (bind(fd, generic, length) == 0 && listen(fd, SOMAXCONN) == 0 &&
      getsockname(fd, generic, &length) == 0) {
    return MasterSocket{fd, ntohs(address.sin_port)};
  }
  const std::string reason = std::strerror(errno);
  close(fd);
  if (port == 0) return Failed("cannot listen on 127.0.0.1: ", reason);
  return Invalid("cannot listen on --master-port ", port, ": ", reason, "; leave it out to get a free port");
}

absl::Status CheckNamesThisHost(const std::string& master_addr) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* addresses = nullptr;
  if (const int error = getaddrinfo(master_addr.c_str(), nullptr, &hints, &addresses); error != 0) {
    return Invalid("--master-addr \"", master_addr, "\": ", gai_strerror(error));
  }
  // Only this host's own addresses can be bound.
  bool local = false;
  for (const addrinfo* address = addresses; address != nullptr && !local; address = address->ai_next) {
    const int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) continue;
    local = bind(fd, address->ai_addr, address->ai_addrlen) == 0;
    close(fd);
  }
  freeaddrinfo(addresses);
  if (local) return absl::OkStatus();
  return Invalid("--master-addr ", master_addr, " is not this host; a job on several needs --nnodes");
}

}  // namespace sluice

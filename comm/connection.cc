#include "comm/connection.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "core/status.h"

namespace sluice {
namespace {

// In network byte order.
struct Header {
  uint32_t type;
  uint32_t rank;
  uint32_t payload_bytes;
};

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

void Enable(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof(on));
}

int LocalPort(int fd) {
  sockaddr_in address{};
  socklen_t length = sizeof(address);
  const bool known = getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length) == 0;
  return known && address.sin_family == AF_INET ? ntohs(address.sin_port) : 0;
}

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Descriptor::~Descriptor() {
  if (valid()) close(fd_);
}

absl::StatusOr<Descriptor> Listen(int port, int inherited_fd) {
  // The original stays open, so that the port is still ours when the ranks meet a second time.
  if (LocalPort(inherited_fd) == port) {
    fcntl(inherited_fd, F_SETFD, FD_CLOEXEC);
    fcntl(inherited_fd, F_SETFL, O_NONBLOCK);
    if (Descriptor copy(fcntl(inherited_fd, F_DUPFD_CLOEXEC, 0)); copy.valid()) return copy;
  }
  Descriptor listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  Enable(listener, SOL_SOCKET, SO_REUSEADDR);
  const sockaddr_in address = Loopback(port);
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return Invalid("cannot listen on MASTER_PORT ", port, ": ", std::strerror(errno));
  }
  return listener;
}

Descriptor Accept(const Descriptor& listener) {
  Descriptor accepted(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (accepted.valid()) Enable(accepted, IPPROTO_TCP, TCP_NODELAY);
  return accepted;
}

Descriptor Connect(int port) {
  Descriptor client(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  Enable(client, IPPROTO_TCP, TCP_NODELAY);
  Enable(client, SOL_SOCKET, SO_REUSEADDR);
  // Bounds the wait for a listener whose queue is full.
  const timeval limit = {.tv_sec = 1};
  setsockopt(client.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
  const sockaddr_in address = Loopback(port);
  if (connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return Descriptor();
  }
  // While nobody listens, the kernel may give the client that very port, and connect it to itself.
  return LocalPort(client.get()) == port ? Descriptor() : std::move(client);
}

pollfd Connection::interest() const {
  return {.fd = socket_.get(), .events = static_cast<int16_t>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT)};
}

void Connection::Send(const Frame& frame) {
  if (!open()) return;
  const Header header = {htonl(static_cast<uint32_t>(frame.type)), htonl(frame.rank),
                         htonl(frame.payload.size())};
  outgoing_.append(reinterpret_cast<const char*>(&header), sizeof(header)).append(frame.payload);
  Flush();
}

void Connection::Flush() {
  while (sent_ < outgoing_.size()) {
    const ssize_t count =
        send(socket_.get(), outgoing_.data() + sent_, outgoing_.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && WouldBlock()) return;
    // Receive closes a broken connection, once it has read the other end's last words.
    if (count < 0) break;
    sent_ += count;
  }
  std::string().swap(outgoing_);
  sent_ = 0;
}

bool Connection::ReadUpTo(size_t bytes) {
  std::array<char, size_t{64} << 10> buffer;
  while (incoming_.size() < bytes) {
    const size_t wanted = std::min(buffer.size(), bytes - incoming_.size());
    const ssize_t count = recv(socket_.get(), buffer.data(), wanted, MSG_DONTWAIT);
    if (count < 0 && WouldBlock()) return false;
    if (count <= 0) {
      *this = Connection();
      return false;
    }
    incoming_.append(buffer.data(), count);
  }
  return true;
}

std::optional<Frame> Connection::Receive(size_t max_bytes) {
  Header header{};
  if (!open() || !ReadUpTo(sizeof(header))) return std::nullopt;
  std::memcpy(&header, incoming_.data(), sizeof(header));
  const uint32_t type = ntohl(header.type);
  const size_t payload_bytes = ntohl(header.payload_bytes);
  if (type > static_cast<uint32_t>(Frame::Type::kGoodbye) || payload_bytes > max_bytes) {
    *this = Connection();
    return std::nullopt;
  }
  if (!ReadUpTo(sizeof(header) + payload_bytes)) return std::nullopt;
  incoming_.erase(0, sizeof(header));
  return Frame{static_cast<Frame::Type>(type), static_cast<int>(ntohl(header.rank)),
               std::exchange(incoming_, {})};
}

}  // namespace sluice

#include "comm/control/connection.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>

namespace sluice {
namespace {

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

pollfd Connection::interest() const {
  return {.fd = socket_.get(), .events = static_cast<int16_t>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT)};
}

void Connection::Send(const Frame& frame) {
  if (!open()) return;
  outgoing_ += Encode(frame);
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

std::optional<Frame> Connection::Receive(size_t max_bytes) {
  std::array<char, size_t{64} << 10> buffer;
  while (open()) {
    absl::StatusOr<std::optional<Frame>> frame = TakeFrame(incoming_, max_bytes);
    if (!frame.ok()) break;
    if (frame->has_value()) return *std::move(frame);
    const size_t wanted = std::min(buffer.size(), kFrameHeaderBytes + max_bytes - incoming_.size());
    const ssize_t count = recv(socket_.get(), buffer.data(), wanted, MSG_DONTWAIT);
    if (count < 0 && WouldBlock()) return std::nullopt;
    if (count <= 0) break;
    incoming_.append(buffer.data(), count);
    heard_ = true;
  }
  *this = Connection();
  return std::nullopt;
}

void WaitFor(std::vector<pollfd> descriptors, Deadline deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now());
  poll(descriptors.data(), descriptors.size(),
       static_cast<int>(std::clamp<int64_t>(left.count(), 0, 60'000)));
}

}  // namespace sluice

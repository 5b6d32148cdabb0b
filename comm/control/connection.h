// Frames over a TCP socket. Nothing here blocks on the other end.
#pragma once

#include <poll.h>

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "comm/control/address.h"
#include "comm/control/frame.h"

namespace sluice {

// Not thread-safe.
class Connection {
 public:
  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  bool open() const { return socket_.valid(); }
  const Descriptor& socket() const { return socket_; }
  // What to wait for before calling Flush and Receive again.
  pollfd interest() const;

  // Queues what the socket will not take now. Does nothing once closed.
  void Send(const Frame& frame);
  void Flush();
  // The next frame, if all of it has arrived. Closes the connection at its end, and at a frame that is
  // malformed or has a longer payload than `max_bytes`.
  std::optional<Frame> Receive(size_t max_bytes);
  // Whether Receive has read anything, if only a part of a frame, since the last call.
  bool TakeSignOfLife() { return std::exchange(heard_, false); }

 private:
  Descriptor socket_;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;
  bool heard_ = false;
};

// Returns when a descriptor is ready, or at the deadline.
void WaitFor(std::vector<pollfd> descriptors, Deadline deadline);

}  // namespace sluice

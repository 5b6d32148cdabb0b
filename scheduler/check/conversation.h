// What the ranks' plans say to each other, and the proof that it fits together. Like CheckPlan, it shares no
// logic with the passes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/plan/plan.h"

namespace sluice {

// One rank's collectives, in order. It is far smaller than the plan, and does not refer to it.
struct Conversation {
  struct Message {
    int peer = 0;     // A rank.
    int content = 0;  // This and all that is called a text is an index into `texts`.
    bool sent = false;
  };
  struct Turn {
    size_t axis = 0;
    int origin = 0;                 // A text.
    int content = -1;               // A text, which the whole group must agree on. An exchange has none.
    std::vector<Message> messages;  // Of an exchange.
  };

  int rank = 0;
  Mesh mesh;
  std::vector<Turn> once;
  std::vector<Turn> step;
  std::vector<std::string> texts;
};

// For a plan that has passed CheckPlan.
Conversation ConversationOf(const Plan& plan);

// The members of each group issue the same collectives in the same order, each send meets a receive of the
// same type, and no ranks wait for each other in a cycle, although a send waits for its receive. Any distinct
// ranks of one mesh may be given: those that are left out count as always ready, and as agreeing.
absl::Status CheckConversations(std::span<const Conversation> ranks);

// A hash for each of the rank's groups, and for each rank that it sends to or receives from.
std::string DigestOf(const Conversation& conversation);
// Takes every rank's, in order. Finds the mismatches that CheckConversations does, in less detail.
absl::Status CheckDigests(std::span<const std::string> digests);

}  // namespace sluice

#include "scheduler/check/conversation.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/ops/collectives.h"
#include "scheduler/check/collective_check.h"

namespace sluice {
namespace {

using plan::Instruction;
using Turn = Conversation::Turn;
using Turns = std::vector<Turn> Conversation::*;

// Equal for types whose elements lie alike in memory.
std::string DescribeMemory(const TensorType& type) {
  if (type.size() == 0) return ToString(TensorType{type.dtype, {0}});
  Shape sizes = type.shape;
  std::erase(sizes, 1);
  Shape order = OrderInMemory(type);
  for (int64_t& axis : order) axis -= std::count(type.shape.begin(), type.shape.begin() + axis, 1);
  return ToString(TensorType{type.dtype, sizes, Layout(order)});
}

class Summarizer {
 public:
  explicit Summarizer(Conversation& conversation) : conversation_(conversation) {}

  std::vector<Turn> TurnsOf(const plan::Cycle& cycle) {
    std::vector<Turn> turns;
    for (const plan::Actor& actor : cycle.actors()) {
      for (const Instruction& instruction : actor.instructions()) {
        if (IsCollective(instruction)) turns.push_back(TurnOf(instruction));
      }
    }
    return turns;
  }

 private:
  int Text(const std::string& text) {
    const auto [entry, added] = numbers_.try_emplace(text, static_cast<int>(numbers_.size()));
    if (added) conversation_.texts.push_back(text);
    return entry->second;
  }

  Turn TurnOf(const Instruction& instruction) {
    const KernelSpec spec = SpecOf(instruction);
    Turn turn{.axis = spec.attrs.As<ops::RankGroup>().mesh_axis, .origin = Text(instruction.origin())};
    if (instruction.kind() == Instruction::EXCHANGE) {
      AddMessages(turn, spec.inputs, spec.attrs.As<ops::ExchangeAttrs>().to, true);
      AddMessages(turn, spec.outputs, spec.attrs.As<ops::ExchangeAttrs>().from, false);
      return turn;
    }
    const auto& wholes = instruction.kind() == Instruction::ALL_GATHER ? spec.outputs : spec.inputs;
    std::string content = absl::StrCat(spec.op->name, " of");
    for (size_t i = 0; i < wholes.size(); ++i) {
      absl::StrAppend(&content, " ", DescribeMemory(wholes[i]));
      if (instruction.kind() != Instruction::ALL_REDUCE)
        absl::StrAppend(&content, " in ", spec.attrs.As<ops::CollectiveAttrs>().blocks[i], " blocks");
    }
    turn.content = Text(content);
    return turn;
  }

  void AddMessages(Turn& turn, const std::vector<TensorType>& types, const Shape& peers, bool sent) {
    for (size_t i = 0; i < types.size(); ++i) {
      const int peer =
          conversation_.mesh.Neighbour(conversation_.rank, turn.axis, static_cast<int>(peers[i]));
      turn.messages.push_back({peer, Text(DescribeMemory(types[i])), sent});
    }
  }

  Conversation& conversation_;
  std::unordered_map<std::string, int> numbers_;
};

// What a group's collectives go through, or the messages from one rank to another.
struct Channel {
  size_t axis = 0;
  int first = 0;      // The group's first rank, or the sender.
  int receiver = -1;  // A group has none.

  bool group() const { return receiver < 0; }
  auto operator<=>(const Channel&) const = default;

  // A group's members, or the sender and the receiver.
  std::vector<int64_t> Ends(const Mesh& mesh) const {
    return group() ? mesh.Group(first, axis) : std::vector<int64_t>{first, receiver};
  }
  std::string Name(const Mesh& mesh) const {
    return group() ? absl::StrCat("in the ", mesh.axes()[axis].name, " group of rank ", first)
                   : absl::StrCat("from rank ", first, " to rank ", receiver);
  }
};

// One rank's part in a collective or message.
struct Entry {
  int turn = 0;
  int content = 0;
};

// For each channel, what has gone through each of its Ends.
using Transcripts = std::map<Channel, std::map<int, std::vector<Entry>>>;

void AddTraffic(const Conversation& rank, const std::vector<Turn>& turns, Transcripts& traffic) {
  for (int index = 0; index < std::ssize(turns); ++index) {
    const Turn& turn = turns[index];
    if (turn.content >= 0) {
      const Channel group{turn.axis, rank.mesh.Neighbour(rank.rank, turn.axis, 0)};
      traffic[group][rank.mesh.Coordinate(rank.rank, turn.axis)].push_back({index, turn.content});
    }
    for (const auto& [peer, content, sent] : turn.messages) {
      const Channel pair{turn.axis, sent ? rank.rank : peer, sent ? peer : rank.rank};
      traffic[pair][sent ? 0 : 1].push_back({index, content});
    }
  }
}

// Since a rank issues all from one lane, and its plan has no deadlock of its own, it comes to each turn once
// the one before has ended. A turn ends once every rank that it has to do with has come to it.
class Rehearsal {
 public:
  Rehearsal(std::span<const Conversation> ranks, Turns turns) {
    for (const Conversation& rank : ranks) {
      speakers_[rank.rank] = {&rank, &(rank.*turns), std::vector<std::vector<int>>((rank.*turns).size())};
      AddTraffic(rank, rank.*turns, traffic_);
    }
  }

  absl::Status Run() {
    for (auto& [channel, ends] : traffic_) RETURN_IF_ERROR(Match(channel, ends));
    std::vector<Speaker*> arrived;
    arrived.reserve(speakers_.size());
    for (auto& [rank, speaker] : speakers_) arrived.push_back(&speaker);
    while (!arrived.empty()) {
      Speaker& speaker = *arrived.back();
      arrived.pop_back();
      if (speaker.done()) continue;
      // Its own arrival at each meeting is yet to be counted, so none of them can have ended.
      const std::vector<int>& meetings = speaker.meetings[speaker.turn];
      speaker.open = std::ssize(meetings) + 1;
      const auto release = [&](Speaker& member) {
        if (--member.open > 0) return;
        ++member.turn;
        arrived.push_back(&member);
      };
      for (const int number : meetings) {
        Meeting& meeting = meetings_[number];
        if (++meeting.arrived < meeting.seats.size()) continue;
        for (const Seat& seat : meeting.seats) release(*seat.speaker);
      }
      release(speaker);
    }
    for (const auto& [rank, speaker] : speakers_) {
      if (!speaker.done()) return Failed("deadlock: ", DescribeCycle(&speaker));
    }
    return absl::OkStatus();
  }

 private:
  struct Speaker {
    const Conversation* conversation = nullptr;
    const std::vector<Turn>* turns = nullptr;
    std::vector<std::vector<int>> meetings;  // For each turn.
    int turn = 0;
    int64_t open = 0;  // Meetings of that turn that have not ended.

    bool done() const { return turn == std::ssize(*turns); }
  };
  struct Seat {
    Speaker* speaker = nullptr;
    int turn = 0;
  };
  // One collective or message.
  struct Meeting {
    std::vector<Seat> seats;
    size_t arrived = 0;
  };

  static std::string Describe(const Speaker& speaker, int index) {
    const std::vector<std::string>& texts = speaker.conversation->texts;
    const Turn& turn = (*speaker.turns)[index];
    std::vector<std::string> parts;
    if (turn.content >= 0) parts.push_back(texts[turn.content]);
    for (const auto& [peer, content, sent] : turn.messages)
      parts.push_back(absl::StrCat(sent ? "send of " : "receive of ", texts[content],
                                   sent ? " to rank " : " from rank ", peer));
    const std::string& origin = texts[turn.origin];
    return absl::StrCat(absl::StrJoin(parts, " and "), origin.empty() ? "" : " at ", origin);
  }

  absl::Status Match(const Channel& channel, std::map<int, std::vector<Entry>>& by_end) {
    const Mesh& mesh = speakers_.begin()->second.conversation->mesh;
    struct End {
      Speaker* speaker;
      const std::vector<Entry>* entries;

      std::string_view Content(size_t n) const {
        return n < entries->size() ? speaker->conversation->texts[(*entries)[n].content] : std::string_view();
      }
      std::string Has(size_t n) const {
        return absl::StrCat("rank ", speaker->conversation->rank, " has ",
                            n < entries->size() ? Describe(*speaker, (*entries)[n].turn) : "none");
      }
    };
    std::vector<End> ends;
    size_t count = 0;
    int position = 0;
    for (const int64_t rank : channel.Ends(mesh)) {
      const auto found = speakers_.find(static_cast<int>(rank));
      if (found != speakers_.end()) {
        ends.push_back({&found->second, &by_end[position]});
        count = std::max(count, ends.back().entries->size());
      }
      ++position;
    }
    for (size_t n = 0; n < count; ++n) {
      for (const End& end : ends) {
        if (end.Content(n) == ends[0].Content(n)) continue;
        return Failed(channel.group() ? "collective " : "message ", n, " ", channel.Name(mesh),
                      " does not match: ", ends[0].Has(n), "; ", end.Has(n));
      }
      Meeting& meeting = meetings_.emplace_back();
      for (const End& end : ends) {
        const Seat& seat = meeting.seats.emplace_back(end.speaker, (*end.entries)[n].turn);
        seat.speaker->meetings[seat.turn].push_back(static_cast<int>(meetings_.size()) - 1);
      }
    }
    return absl::OkStatus();
  }

  // A rank that a stuck one waits for.
  const Speaker* Awaited(const Speaker& stuck) const {
    for (const int number : stuck.meetings[stuck.turn]) {
      for (const Seat& seat : meetings_[number].seats) {
        if (seat.speaker->turn < seat.turn) return seat.speaker;
      }
    }
    return &stuck;
  }

  std::string DescribeCycle(const Speaker* speaker) const {
    for (std::set<const Speaker*> seen; seen.insert(speaker).second;) speaker = Awaited(*speaker);
    std::vector<std::string> waits;
    for (const Speaker* first = speaker; waits.empty() || speaker != first; speaker = Awaited(*speaker)) {
      waits.push_back(absl::StrCat("rank ", speaker->conversation->rank, " waits for rank ",
                                   Awaited(*speaker)->conversation->rank, " in its ",
                                   Describe(*speaker, speaker->turn)));
    }
    return absl::StrJoin(waits, "; ");
  }

  std::map<int, Speaker> speakers_;  // By rank.
  Transcripts traffic_;
  std::vector<Meeting> meetings_;
};

}  // namespace

Conversation ConversationOf(const Plan& plan) {
  Conversation conversation{.rank = plan.rank(), .mesh = MeshOf(plan)};
  Summarizer summarizer(conversation);
  conversation.once = summarizer.TurnsOf(plan.once());
  conversation.step = summarizer.TurnsOf(plan.step());
  return conversation;
}

absl::Status CheckConversations(std::span<const Conversation> ranks) {
  RETURN_IF_ERROR(Annotate("the ranks' plans do not fit together before the first step",
                           Rehearsal(ranks, &Conversation::once).Run()));
  return Annotate("the ranks' plans do not fit together", Rehearsal(ranks, &Conversation::step).Run());
}

// A line for each end of a channel that the rank is at: the channel, how many ends it has, and a hash.
std::string DigestOf(const Conversation& conversation) {
  std::string digest;
  for (const Turns turns : {&Conversation::once, &Conversation::step}) {
    Transcripts traffic;
    AddTraffic(conversation, conversation.*turns, traffic);
    for (const auto& [channel, ends] : traffic) {
      for (const auto& [end, entries] : ends) {
        uint64_t hash = StableHash("");
        for (const Entry& entry : entries) hash = StableHash(conversation.texts[entry.content], hash);
        absl::StrAppend(&digest, channel.group() ? "collectives " : "messages ",
                        channel.Name(conversation.mesh),
                        turns == &Conversation::once ? " before the first step" : "", "\t",
                        channel.Ends(conversation.mesh).size(), "\t", absl::Hex(hash), "\n");
      }
    }
  }
  return digest;
}

absl::Status CheckDigests(std::span<const std::string> digests) {
  struct Claim {
    size_t rank;
    std::string_view ends;
    std::string_view hash;
    int count = 0;
  };
  std::map<std::string_view, Claim> claims;
  for (size_t rank = 0; rank < digests.size(); ++rank) {
    for (const std::string_view line : absl::StrSplit(digests[rank], '\n', absl::SkipEmpty())) {
      const std::vector<std::string_view> fields = absl::StrSplit(line, '\t');
      Claim& claim = claims.try_emplace(fields[0], rank, fields[1], fields[2]).first->second;
      if (claim.hash != fields[2])
        return Failed("ranks ", claim.rank, " and ", rank, " disagree on the ", fields[0]);
      ++claim.count;
    }
  }
  for (const auto& [channel, claim] : claims) {
    if (absl::StrCat(claim.count) != claim.ends)
      return Failed("rank ", claim.rank, " expects ", channel, ", but another rank there has none");
  }
  return absl::OkStatus();
}

}  // namespace sluice

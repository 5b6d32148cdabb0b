#include "test/fuzz/mutator.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "google/protobuf/unknown_field_set.h"

namespace sluice::fuzz {
namespace {

using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

// The start and the size of the run of bytes round `at` that has no separator.
std::pair<size_t, size_t> RunAt(std::string_view text, size_t at, std::string_view separators) {
  const size_t start = text.substr(0, at).find_last_of(separators) + 1;
  return {start, std::min(text.find_first_of(separators, at), text.size()) - start};
}

}  // namespace

// Small, or next to a power of two.
int64_t Mutator::Number() {
  uint64_t magnitude = Below(9);
  if (Below(2) == 0) magnitude = magnitude % 3 - 1 + (uint64_t{1} << Below(64));
  return static_cast<int64_t>(Below(4) == 0 ? -magnitude : magnitude);
}

std::string Mutator::Word() {
  return words_.empty() || Below(4) == 0 ? std::to_string(Number()) : words_[Below(words_.size())];
}

std::string Mutator::Piece(const std::string& bytes) {
  const size_t start = Below(bytes.size() + 1);
  return bytes.substr(start, 1 + Below(size_t{1} << Below(8)));
}

void Mutator::Bytes(std::string& bytes) {
  // Headers come first.
  constexpr size_t kHeaderBytes = 32;
  const size_t at = Below((Below(4) == 0 ? std::min(bytes.size(), kHeaderBytes) : bytes.size()) + 1);
  const auto overwrite = [&](const std::string& piece) { bytes.replace(at, piece.size(), piece); };
  switch (Below(10)) {
    case 0:
      overwrite({static_cast<char>(bytes[at] ^ 1 << Below(8))});
      break;
    case 1:
      overwrite({static_cast<char>(random_())});
      break;
    case 2:
    case 3: {
      const int64_t number = Number();
      std::string word(reinterpret_cast<const char*>(&number), size_t{1} << Below(4));
      if (Below(4) == 0) std::ranges::reverse(word);
      bytes.replace(at - at % word.size(), word.size(), word);
      break;
    }
    case 4:
      bytes.erase(at, Below(4) == 0 ? bytes.size() : 1 + Below(8));
      break;
    case 5:
      bytes.insert(at, Word());
      break;
    case 6:
      overwrite(Word());
      break;
    case 7:
      bytes.insert(at, Piece(AnyInput()));
      break;
    case 8:
      overwrite(Piece(AnyInput()));
      break;
    default: {
      const std::string piece = bytes.substr(at, 1 + Below(16));
      for (size_t copies = size_t{1} << Below(8); copies > 0; --copies) bytes.insert(at, piece);
    }
  }
}

void Mutator::Text(std::string& text) {
  if (Below(4) == 0) return Bytes(text);
  constexpr std::string_view kSeparators[] = {" \t\n,:[]{}\"", "\t \n,:[]{}\"", ",\t\n[]{}", "\n"};
  const std::string_view separators = kSeparators[Below(std::size(kSeparators))];
  const std::string& donor = AnyInput();
  const auto [donor_start, donor_size] = RunAt(donor, Below(donor.size() + 1), separators);
  const std::string run = Below(2) == 0 ? Word() : donor.substr(donor_start, donor_size);
  const auto [start, size] = RunAt(text, Below(text.size() + 1), separators);
  if (Below(4) == 0) {
    text.insert(start, run + separators[0]);
  } else {
    text.replace(start, size, run);
  }
}

void Mutator::Fields(std::string& encoded, const std::string& donor) {
  UnknownFieldSet fields;
  UnknownFieldSet offered;
  if (Below(16) == 0 || !fields.ParseFromString(encoded) || fields.empty()) {
    if (Below(2) == 0) return Bytes(encoded);
    encoded = Below(2) == 0 ? donor : Word();
    return;
  }
  offered.ParseFromString(donor);
  const auto any_of = [&](const UnknownFieldSet& set) { return static_cast<int>(Below(set.field_count())); };
  // The longer of two, since most of a model is in one field.
  const auto length = [&](int index) {
    const UnknownField& field = fields.field(index);
    return field.type() == UnknownField::TYPE_LENGTH_DELIMITED ? field.length_delimited().size() : 0;
  };
  const int index = std::ranges::max({any_of(fields), any_of(fields)}, {}, length);
  const int number = fields.field(index).number();
  // Fields of one number keep their order, which is that of a node's inputs.
  UnknownFieldSet changed;
  for (int i = 0; i < index; ++i) changed.AddField(fields.field(i));
  const UnknownField& field = fields.field(index);
  if (Below(8) == 0) {
    for (size_t copies = Below(3); copies > 0; --copies) changed.AddField(field);
    if (!offered.empty() && Below(2) == 0) changed.AddField(offered.field(any_of(offered)));
  } else if (field.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
    std::string inner(field.length_delimited());
    std::string inner_donor;
    for (int i = 0, seen = 0; i < offered.field_count(); ++i) {
      const UnknownField& offer = offered.field(i);
      if (offer.number() == number && offer.type() == field.type() && Below(++seen) == 0) {
        inner_donor = offer.length_delimited();
      }
    }
    Fields(inner, inner_donor);
    changed.AddLengthDelimited(number, inner);
  } else if (field.type() == UnknownField::TYPE_FIXED32) {
    changed.AddFixed32(number, static_cast<uint32_t>(Below(2) == 0 ? random_() : Number()));
  } else {
    changed.AddVarint(number, Number());
  }
  for (int i = index + 1; i < fields.field_count(); ++i) changed.AddField(fields.field(i));
  changed.SerializeToString(&encoded);
}

}  // namespace sluice::fuzz

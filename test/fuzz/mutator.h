// Small random changes to an input.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace sluice::fuzz {

class Mutator {
 public:
  // Takes pieces from `words` and from `corpus`, which must outlive it. The latter may not be empty.
  Mutator(uint64_t seed, const std::vector<std::string>& words, const std::vector<std::string>& corpus)
      : random_(seed), words_(words), corpus_(corpus) {}

  size_t Below(size_t end) { return random_() % end; }
  const std::string& AnyInput() { return corpus_[Below(corpus_.size())]; }

  void Bytes(std::string& bytes);
  // Mostly replaces a whole word, number or line.
  void Text(std::string& text);
  // Mostly changes one field of a Protobuf message, at any depth, and keeps the lengths round it right.
  void Protobuf(std::string& encoded) { Fields(encoded, AnyInput()); }

 private:
  int64_t Number();
  std::string Word();
  std::string Piece(const std::string& bytes);
  // `donor` is the message at the same place in another input.
  void Fields(std::string& encoded, const std::string& donor);

  std::mt19937_64 random_;
  const std::vector<std::string>& words_;
  const std::vector<std::string>& corpus_;
};

}  // namespace sluice::fuzz

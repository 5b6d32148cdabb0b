// Parses expressions into functions that evaluate them. Faults are thrown, as an Error.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "job/data/text/template/builtins.h"
#include "job/data/text/template/lexer.h"
#include "job/data/text/template/object.h"

namespace sluice::jinja {

// Each name in a template has one slot.
using Variables = std::vector<Object>;
using Expression = std::function<Object(const Variables&)>;

class ExpressionParser {
 public:
  // `line` follows the lexeme that was looked at last.
  ExpressionParser(std::vector<Lexeme> lexemes, int& line) : lexemes_(std::move(lexemes)), line_(line) {}

  const std::map<std::string, size_t>& slots() const { return slots_; }

 protected:
  // Bounds the recursion of parsing, and so that of evaluating.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  const Lexeme& Peek(size_t ahead = 0);
  const Lexeme& Next();
  // Whether a name or a symbol comes next.
  bool At(std::string_view word, size_t ahead = 0);
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  const std::string& ExpectName();
  size_t SlotOf(const std::string& name) { return slots_.try_emplace(name, slots_.size()).first->second; }

  Expression ParseExpression();
  // Without "a if b else c".
  Expression ParseOr();

  std::set<size_t> slots_read_;

 private:
  // A run of operators or filters is a list of these, so that its length costs no stack.
  using Step = std::function<Object(const Object& before, const Variables&)>;

  static Expression Chain(Expression first, std::vector<Step> steps);
  [[noreturn]] void Unexpected(std::string_view wanted);
  // Calls `item` up to `closing`. Says whether there was a comma.
  bool ParseCommas(std::string_view closing, const std::function<void()>& item);

  Expression ParseLogical(bool is_or);
  Expression ParseNot();
  Expression ParseBinary(size_t level);
  Expression ParseSigned();
  Expression ParsePrimary();
  Expression ParseName();
  Expression ParseItems(Object::Kind kind, std::string_view closing);
  Expression ParseEntries(Object::Kind kind, std::string_view closing);
  // Attributes, methods and subscripts; and with `filters`, those and tests too.
  Expression ParseSuffixes(Expression first, bool filters);
  Step ParseSubscript();
  Step ParseCall(Builtin::Kind kind, const std::string& name);

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int& line_;
  int depth_ = 0;
  std::map<std::string, size_t> slots_;
};

}  // namespace sluice::jinja

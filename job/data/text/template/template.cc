#include "job/data/text/template/template.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "job/data/text/template/expressions.h"

namespace sluice::jinja {
namespace {

struct Rendering {
  Variables variables;
  std::string out;
  int line = 1;
};

enum class Flow : uint8_t { kOn, kContinue, kBreak };
using Statement = std::function<Flow(Rendering&)>;

// What a loop's body sets lasts for one turn.
class SavedVariables {
 public:
  SavedVariables(const std::set<size_t>& slots, Variables& variables) : variables_(variables) {
    SpendSteps(slots.size());
    for (const size_t slot : slots) saved_.emplace_back(slot, variables[slot]);
  }

  void Restore() const {
    SpendSteps(saved_.size());
    for (const auto& [slot, value] : saved_) variables_[slot] = value;
  }

 private:
  Variables& variables_;
  std::vector<std::pair<size_t, Object>> saved_;
};

struct ForLoop {
  std::vector<size_t> targets;
  size_t loop_slot = 0;
  std::set<size_t> locals;
  Expression sequence;
  Expression condition;
  Statement body;

  void Bind(const Object& item, Variables& variables) const {
    SpendSteps(targets.size());
    if (targets.size() == 1) {
      variables[targets[0]] = item;
      return;
    }
    const Object parts = item.Iterated();
    if (parts.items().size() != targets.size())
      Throw("cannot unpack ", parts.items().size(), " values into ", targets.size(), " names");
    for (size_t i = 0; i < targets.size(); ++i) variables[targets[i]] = parts.items()[i];
  }

  Flow operator()(Rendering& state) const {
    const int line = state.line;
    const SavedVariables saved(locals, state.variables);
    Object list = sequence(state.variables).Iterated();
    if (condition) {
      Object::Items kept;
      for (const Object& item : list.items()) {
        Bind(item, state.variables);
        if (condition(state.variables).IsTrue()) kept.push_back(item);
      }
      list = Object::List(std::move(kept));
      saved.Restore();
    }
    Flow flow = Flow::kOn;
    for (int64_t i = 0; i < std::ssize(list.items()) && flow != Flow::kBreak; ++i) {
      Bind(list.items()[i], state.variables);
      state.variables[loop_slot] = Object::Loop(list, i);
      flow = body(state);
      state.line = line;
      saved.Restore();
    }
    return Flow::kOn;
  }
};

class StatementParser : public ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Up to one of the tags `ends`, whose name comes next; without any, up to the template's end.
  Statement ParseBody(const std::vector<std::string_view>& ends = {}) {
    const Nesting nesting(*this);
    std::vector<std::pair<int, Statement>> statements;
    while (Peek().kind != Lexeme::Kind::kEnd) {
      if (At("{%") && std::ranges::any_of(ends, [&](std::string_view end) { return At(end, 1); })) break;
      const int line = Peek().line;
      statements.emplace_back(line, ParseStatement());
    }
    if (Next().kind == Lexeme::Kind::kEnd && !ends.empty()) Throw("the tag \"", ends.back(), "\" is missing");
    return [statements = std::move(statements)](Rendering& state) {
      for (const auto& [line, statement] : statements) {
        state.line = line;
        SpendSteps();
        if (const Flow flow = statement(state); flow != Flow::kOn) return flow;
      }
      return Flow::kOn;
    };
  }

 private:
  Statement ParseStatement() {
    if (Peek().kind == Lexeme::Kind::kText) {
      return [text = Next().text](Rendering& state) {
        Append(state.out, text);
        return Flow::kOn;
      };
    }
    if (Accept("{{")) {
      return [value = ParseUpTo("}}")](Rendering& state) {
        Print(value(state.variables), state.out);
        return Flow::kOn;
      };
    }
    Expect("{%");
    const std::string& tag = ExpectName();
    if (tag == "if") return ParseIf();
    if (tag == "for") return ParseFor();
    if (tag == "set") return ParseSet();
    if (tag == "generation") return ParseGeneration();
    if (!in_loop_ || (tag != "break" && tag != "continue"))
      Throw("the tag \"", tag, "\" is not supported here");
    Expect("%}");
    return [flow = tag == "break" ? Flow::kBreak : Flow::kContinue](Rendering&) { return flow; };
  }

  Expression ParseUpTo(std::string_view closing) {
    Expression value = ParseExpression();
    Expect(closing);
    return value;
  }

  // From the end of the opening tag to that of the closing one.
  Statement ParseBlock(std::string_view end) {
    Expect("%}");
    Statement body = ParseBody({end});
    Next();
    Expect("%}");
    return body;
  }

  Statement ParseIf() {
    struct Branch {
      int line;
      Expression condition;  // None for "else".
      Statement body;
    };
    std::vector<Branch> branches;
    do {
      branches.push_back({Peek().line, ParseUpTo("%}"), ParseBody({"elif", "else", "endif"})});
    } while (Accept("elif"));
    if (Next().text == "else") {
      branches.push_back({Peek().line, nullptr, ParseBlock("endif")});
    } else {
      Expect("%}");
    }
    return [branches = std::move(branches)](Rendering& state) {
      for (const auto& [line, condition, body] : branches) {
        state.line = line;
        SpendSteps();
        if (!condition || condition(state.variables).IsTrue()) return body(state);
      }
      return Flow::kOn;
    };
  }

  // Adds the variables that the block sets to `locals`.
  Statement ParseScope(std::string_view end, bool is_loop, std::set<size_t>& locals) {
    std::swap(locals, slots_set_);
    std::swap(is_loop, in_loop_);
    Statement body = ParseBlock(end);
    std::swap(is_loop, in_loop_);
    std::swap(locals, slots_set_);
    return body;
  }

  Statement ParseFor() {
    ForLoop loop{.loop_slot = SlotOf("loop")};
    do loop.targets.push_back(SlotOf(ExpectName()));
    while (Accept(","));
    loop.locals.insert(loop.targets.begin(), loop.targets.end());
    loop.locals.insert(loop.loop_slot);
    Expect("in");
    loop.sequence = ParseOr();
    slots_read_.clear();
    if (Accept("if")) loop.condition = ParseExpression();
    SpendSteps(read_by_conditions_.size());
    const std::set<size_t> outer = read_by_conditions_;
    read_by_conditions_.merge(slots_read_);
    loop.body = ParseScope("endfor", /*is_loop=*/true, loop.locals);
    read_by_conditions_ = outer;
    return loop;
  }

  // It marks the assistant's text for transformers, and changes none.
  Statement ParseGeneration() {
    std::set<size_t> locals;
    Statement body = ParseScope("endgeneration", /*is_loop=*/false, locals);
    return [locals = std::move(locals), body = std::move(body)](Rendering& state) {
      const SavedVariables saved(locals, state.variables);
      body(state);
      saved.Restore();
      return Flow::kOn;
    };
  }

  Statement ParseSet() {
    const std::string& name = ExpectName();
    const size_t slot = SlotOf(name);
    const std::string member = Accept(".") ? ExpectName() : "";
    if (member.empty()) slots_set_.insert(slot);
    // Jinja tests each item between the turns, but here all are tested first.
    if (!member.empty() && read_by_conditions_.contains(slot))
      Throw("to change \"", name, "\" in a loop whose \"if\" reads it is not supported");
    if (At("%}")) Throw("the tag \"set\" is not supported with a block");
    Expect("=");
    return [slot, member, value = ParseUpTo("%}")](Rendering& state) {
      if (member.empty()) {
        state.variables[slot] = value(state.variables);
      } else {
        state.variables[slot].SetMember(member, value(state.variables));
      }
      return Flow::kOn;
    };
  }

  std::set<size_t> slots_set_;
  std::set<size_t> read_by_conditions_;
  bool in_loop_ = false;
};

}  // namespace

struct Template::Parsed {
  Statement body;
  std::map<std::string, size_t> slots;
  Variables unset;
};

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  if (source.size() > kMaxTemplateBytes)
    return Invalid("it has ", source.size(), " bytes; a template may have at most ", kMaxTemplateBytes);
  int line = 1;
  try {
    const Budget budget;
    StatementParser parser(Lex(source, line), line);
    Parsed parsed{parser.ParseBody(), parser.slots(), Variables(parser.slots().size())};
    for (const auto& [name, slot] : parsed.slots)
      parsed.unset[slot] = IsFunction(name) ? Object::Function() : Object::Undefined(name);
    Template result;
    result.parsed_ = std::make_shared<Parsed>(std::move(parsed));
    return result;
  } catch (const Error& error) {
    return Invalid("line ", line, ": ", error.message);
  }
}

absl::StatusOr<std::string> Template::Render(const Object::Entries& variables) const {
  Rendering state{parsed_->unset};
  for (const auto& [name, value] : variables) {
    if (const auto found = parsed_->slots.find(name); found != parsed_->slots.end())
      state.variables[found->second] = value;
  }
  try {
    const Budget budget;
    parsed_->body(state);
    return std::move(state.out);
  } catch (const Error& error) {
    return Invalid("line ", state.line, ": ", error.message);
  }
}

}  // namespace sluice::jinja

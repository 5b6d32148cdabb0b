#include "job/data/text/template/expressions.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "job/data/text/template/operators.h"

namespace sluice::jinja {
namespace {

// From the loosest to the tightest. The first are the comparisons.
constexpr std::array<std::string_view, 8> kBinaryLevels[] = {
    {"==", "!=", "<", "<=", ">", ">=", "in", "not"}, {"+", "-"}, {"~"}, {"*", "/", "//", "%", "**"}};

Expression Constant(Object value) {
  return [value = std::move(value)](const Variables&) { return value; };
}

// For a part that may be left out.
Object Evaluated(const Expression& expression, const Variables& variables) {
  return expression ? expression(variables) : Object();
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxDepth) Throw("it nests more than ", kMaxDepth, " levels deep");
}

const Lexeme& ExpressionParser::Peek(size_t ahead) {
  return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::Next() {
  const Lexeme& taken = Peek();
  ++next_;
  line_ = taken.line;
  return taken;
}

bool ExpressionParser::At(std::string_view word, size_t ahead) {
  const Lexeme& next = Peek(ahead);
  return (next.kind == Lexeme::Kind::kName || next.kind == Lexeme::Kind::kSymbol) && next.text == word;
}

bool ExpressionParser::Accept(std::string_view word) { return At(word) && Next().text == word; }

void ExpressionParser::Unexpected(std::string_view wanted) {
  const Lexeme& found = Next();
  Throw("\"", found.text, "\" is not supported here; expected ", wanted);
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Accept(word)) Unexpected(absl::StrCat("\"", word, "\""));
}

const std::string& ExpressionParser::ExpectName() {
  if (Peek().kind != Lexeme::Kind::kName) Unexpected("a name");
  return Next().text;
}

bool ExpressionParser::ParseCommas(std::string_view closing, const std::function<void()>& item) {
  bool has_comma = false;
  while (!At(closing)) {
    item();
    if (!Accept(",")) break;
    has_comma = true;
  }
  Expect(closing);
  return has_comma;
}

Expression ExpressionParser::Chain(Expression first, std::vector<Step> steps) {
  if (steps.empty()) return first;
  return [first = std::move(first), steps = std::move(steps)](const Variables& variables) {
    SpendSteps(steps.size());
    Object value = first(variables);
    for (const Step& step : steps) value = step(value, variables);
    return value;
  };
}

Expression ExpressionParser::ParseExpression() {
  const Nesting nesting(*this);
  Expression value = ParseOr();
  if (!Accept("if")) return value;
  Expression condition = ParseOr();
  Expression otherwise = Accept("else") ? ParseExpression() : nullptr;
  return [value = std::move(value), condition = std::move(condition),
          otherwise = std::move(otherwise)](const Variables& variables) {
    SpendSteps();
    return Evaluated(condition(variables).IsTrue() ? value : otherwise, variables);
  };
}

Expression ExpressionParser::ParseOr() { return ParseLogical(/*is_or=*/true); }

Expression ExpressionParser::ParseLogical(bool is_or) {
  const auto operand = [&] { return is_or ? ParseLogical(/*is_or=*/false) : ParseNot(); };
  Expression first = operand();
  std::vector<Step> steps;
  while (Accept(is_or ? "or" : "and")) {
    steps.emplace_back([is_or, right = operand()](const Object& left, const Variables& variables) {
      return left.IsTrue() == is_or ? left : right(variables);
    });
  }
  return Chain(std::move(first), std::move(steps));
}

Expression ExpressionParser::ParseNot() {
  if (!Accept("not")) return ParseBinary(0);
  const Nesting nesting(*this);
  return Chain(ParseNot(),
               {[](const Object& value, const Variables&) { return Object::Bool(!value.IsTrue()); }});
}

Expression ExpressionParser::ParseBinary(size_t level) {
  if (level == std::size(kBinaryLevels)) return ParseSuffixes(ParseSigned(), /*filters=*/true);
  Expression first = ParseBinary(level + 1);
  std::vector<Step> steps;
  while (std::ranges::any_of(kBinaryLevels[level], [&](std::string_view symbol) { return At(symbol); })) {
    std::string symbol = Next().text;
    if (symbol == "not") absl::StrAppend(&symbol, " ", ExpectName());
    const BinaryOperator apply = FindOperator(symbol);
    if (apply == nullptr) Throw("the operator \"", symbol, "\" is not supported");
    if (level == 0 && !steps.empty()) Throw("a chain of comparisons is not supported");
    steps.emplace_back(
        [apply, right = ParseBinary(level + 1)](const Object& left, const Variables& variables) {
          return apply(left, right(variables));
        });
  }
  return Chain(std::move(first), std::move(steps));
}

Expression ExpressionParser::ParseSigned() {
  if (!Accept("-")) return ParseSuffixes(ParsePrimary(), /*filters=*/false);
  const Nesting nesting(*this);
  return Chain(ParseSigned(), {[subtract = FindOperator("-")](const Object& value, const Variables&) {
                 return subtract(Object::Integer(0), value);
               }});
}

Expression ExpressionParser::ParsePrimary() {
  if (Accept("(")) return ParseItems(Object::Kind::kTuple, ")");
  if (Accept("[")) return ParseItems(Object::Kind::kList, "]");
  if (Accept("{")) return ParseEntries(Object::Kind::kDict, "}");
  if (Peek().kind == Lexeme::Kind::kName) return ParseName();
  if (Peek().kind == Lexeme::Kind::kInteger) {
    const std::string& digits = Next().text;
    int64_t value = 0;
    if (!absl::SimpleAtoi(digits, &value))
      Throw("the number \"", digits, "\" is not supported; only integers are");
    return Constant(Object::Integer(value));
  }
  if (Peek().kind != Lexeme::Kind::kString) Unexpected("a value");
  std::string text;
  while (Peek().kind == Lexeme::Kind::kString) text += Next().text;
  return Constant(Object::String(text));
}

Expression ExpressionParser::ParseName() {
  const std::string& name = Next().text;
  if (name == "true" || name == "True") return Constant(Object::Bool(true));
  if (name == "false" || name == "False") return Constant(Object::Bool(false));
  if (name == "none" || name == "None") return Constant(Object::None());
  if (name == "namespace" && Accept("(")) return ParseEntries(Object::Kind::kNamespace, ")");
  if (At("(")) return Chain(Constant({}), {ParseCall(Builtin::Kind::kFunction, name)});
  const size_t slot = SlotOf(name);
  slots_read_.insert(slot);
  return [slot](const Variables& variables) { return variables[slot]; };
}

Expression ExpressionParser::ParseItems(Object::Kind kind, std::string_view closing) {
  std::vector<Expression> parts;
  const bool has_comma = ParseCommas(closing, [&] { parts.push_back(ParseExpression()); });
  if (kind == Object::Kind::kTuple && parts.size() == 1 && !has_comma) return std::move(parts[0]);
  return [kind, parts = std::move(parts)](const Variables& variables) {
    Object::Items items;
    items.reserve(parts.size());
    for (const Expression& part : parts) items.push_back(part(variables));
    return Object::List(std::move(items), kind);
  };
}

Expression ExpressionParser::ParseEntries(Object::Kind kind, std::string_view closing) {
  const bool dict = kind == Object::Kind::kDict;
  std::vector<std::pair<Expression, Expression>> parts;
  ParseCommas(closing, [&] {
    Expression key = dict ? ParseExpression() : Constant(Object::String(ExpectName()));
    Expect(dict ? ":" : "=");
    parts.emplace_back(std::move(key), ParseExpression());
  });
  return [kind, parts = std::move(parts)](const Variables& variables) {
    Object::Entries entries;
    for (const auto& [key, value] : parts) {
      entries.emplace_back(key(variables).string(), value(variables));
      SpendBytes(entries.back().first.size());
    }
    return Object::Dict(std::move(entries), kind);
  };
}

Expression ExpressionParser::ParseSuffixes(Expression first, bool filters) {
  std::vector<Step> steps;
  while (true) {
    if (filters && Accept("|")) {
      steps.push_back(ParseCall(Builtin::Kind::kFilter, ExpectName()));
    } else if (filters && Accept("is")) {
      const bool wanted = !Accept("not");
      steps.emplace_back([wanted, test = ParseCall(Builtin::Kind::kTest, ExpectName())](
                             const Object& value, const Variables& variables) {
        return Object::Bool(test(value, variables).IsTrue() == wanted);
      });
    } else if (!filters && Accept("[")) {
      steps.push_back(ParseSubscript());
    } else if (!filters && Accept(".")) {
      const std::string& name = ExpectName();
      const auto attribute = [name](const Object& value, const Variables&) { return Attribute(value, name); };
      steps.push_back(At("(") ? ParseCall(Builtin::Kind::kMethod, name) : attribute);
    } else {
      return Chain(std::move(first), std::move(steps));
    }
  }
}

ExpressionParser::Step ExpressionParser::ParseSubscript() {
  Expression start = At(":") ? nullptr : ParseExpression();
  if (Accept("]")) {
    return [key = std::move(start)](const Object& value, const Variables& variables) {
      return Subscript(value, key(variables));
    };
  }
  Expect(":");
  Expression stop = At(":") || At("]") ? nullptr : ParseExpression();
  Expression step = Accept(":") && !At("]") ? ParseExpression() : nullptr;
  Expect("]");
  return [start = std::move(start), stop = std::move(stop), step = std::move(step)](
             const Object& value, const Variables& variables) {
    return Slice(value, Evaluated(start, variables), Evaluated(stop, variables), Evaluated(step, variables));
  };
}

ExpressionParser::Step ExpressionParser::ParseCall(Builtin::Kind kind, const std::string& name) {
  const Builtin& builtin = FindBuiltin(kind, name);
  std::array<Expression, Builtin::kMostParameters> arguments;
  size_t count = 0;
  const auto parse_argument = [&] {
    size_t place = count++;
    std::string shown = absl::StrCat("argument ", count);
    if (At("=", 1)) {
      const std::string& keyword = ExpectName();
      Next();
      place = std::ranges::find(builtin.parameters, keyword) - builtin.parameters.begin();
      shown = absl::StrCat("the argument \"", keyword, "\"");
    }
    if (place >= arguments.size() || builtin.parameters[place].empty() || arguments[place])
      Throw(shown, " of \"", name, "\" is not supported");
    arguments[place] = ParseExpression();
  };
  if (Accept("(")) {
    ParseCommas(")", parse_argument);
  } else if (kind == Builtin::Kind::kTest && !builtin.parameters[0].empty()) {
    const Nesting nesting(*this);
    arguments[0] = ParseSuffixes(ParsePrimary(), /*filters=*/false);
  }
  return [call = builtin.call, arguments = std::move(arguments)](const Object& self,
                                                                 const Variables& variables) {
    Builtin::Arguments values;
    for (size_t i = 0; i < values.size(); ++i) values[i] = Evaluated(arguments[i], variables);
    return call(self, values);
  };
}

}  // namespace sluice::jinja

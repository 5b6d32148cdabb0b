// What a template's operators and subscripts do. All throw an Error for the wrong kind of value.
#pragma once

#include <string_view>

#include "job/data/text/template/object.h"

namespace sluice::jinja {

using BinaryOperator = Object (*)(const Object& left, const Object& right);
// By its symbol, such as "+" or "in". Null if it is not supported.
BinaryOperator FindOperator(std::string_view symbol);

// value.name
Object Attribute(const Object& value, std::string_view name);
// value[key]
Object Subscript(const Object& value, const Object& key);
// value[start:stop:step], where those that were left out are not given().
Object Slice(const Object& value, const Object& start, const Object& stop, const Object& step);

// As `text.find(part, from)`, but in linear time.
size_t Search(std::string_view text, std::string_view part, size_t from = 0);

}  // namespace sluice::jinja

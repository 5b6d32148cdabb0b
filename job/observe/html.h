// Text in a web page.
#pragma once

#include <string>
#include <string_view>

namespace sluice {

// For the content of an element or a quoted attribute, in HTML or SVG. Whatever is not UTF-8, and each
// control character but the newline, becomes U+FFFD.
std::string EscapeHtml(std::string_view text);

// One entry of a legend: a square in the colour of a CSS class, and its meaning.
std::string LegendKey(std::string_view colour, std::string_view meaning);

}  // namespace sluice

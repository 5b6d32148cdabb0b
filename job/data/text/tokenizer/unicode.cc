#include "job/data/text/tokenizer/unicode.h"

#include <utf8_validity.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"

namespace sluice::tokenizing {
namespace {

struct Range {
  char32_t first, last;
};

// These hold each control, accent and punctuation mark that Unicode 8 lacks, and none that it has.
// `tools/bench/run tokenizers` checks both tables, on every character.
constexpr Range kAfterUnicode8[] = {
    {0x61D, 0x61D},     {0x7FD, 0x7FD},     {0x890, 0x8E2},     {0x9FD, 0x9FE},     {0xA76, 0xA76},
    {0xAFA, 0xAFF},     {0xB55, 0xB55},     {0xC04, 0xC3C},     {0xC77, 0xC77},     {0xC84, 0xC84},
    {0xD00, 0xD00},     {0xD3B, 0xD3C},     {0xD81, 0xD81},     {0xEBA, 0xEBA},     {0xECE, 0xECE},
    {0x180F, 0x1886},   {0x1ABF, 0x1AEB},   {0x1B4E, 0x1B4F},   {0x1B7D, 0x1B7F},   {0x1DF6, 0x1DFB},
    {0x2E43, 0x2E5D},   {0xA82C, 0xA82C},   {0xA8C5, 0xA8C5},   {0xA8FF, 0xA8FF},   {0xA9BD, 0xA9BD},
    {0x10D24, 0x10F89}, {0x11070, 0x11074}, {0x110C2, 0x110CD}, {0x111CF, 0x111CF}, {0x1123E, 0x11241},
    {0x1133B, 0x1133B}, {0x113BB, 0x1145E}, {0x11660, 0x1166C}, {0x116B9, 0x116B9}, {0x1182F, 0x11FFF},
    {0x12FF1, 0x1612F}, {0x16D6D, 0x16F4F}, {0x16FE2, 0x16FE4}, {0x1CF00, 0x1CF46}, {0x1E000, 0x1E6F5},
    {0x1E944, 0x1E95F}};
// Likewise for Unicode 9, and the characters that take part in normalization.
constexpr Range kAfterUnicode9[] = {
    {0x7FD, 0x7FD},     {0x897, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},     {0xD3B, 0xD3C},
    {0xEBA, 0xEBA},     {0x1715, 0x1715},   {0x1ABF, 0x1AEB},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C9, 0x105E4}, {0x10D24, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11382, 0x113D0},
    {0x1145E, 0x1145E}, {0x11839, 0x11A99}, {0x11D42, 0x1612F}, {0x16D63, 0x16FF1}, {0x1E08F, 0x1E6F5}};

bool IsAmong(std::span<const Range> ranges, char32_t code) {
  const auto range = std::ranges::lower_bound(ranges, code, {}, &Range::last);
  return range != ranges.end() && range->first <= code;
}

const utf8proc_property_t& PropertiesOf(char32_t code) {
  return *utf8proc_get_property(static_cast<int32_t>(code));
}

bool HasCategory(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const int category = PropertiesOf(code).category;
  return first <= category && category <= last;
}

bool HadCategory(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  return HasCategory(code, first, last) && !IsAmong(kAfterUnicode8, code);
}

// Appends decomposed characters in the form, and clears them. utf8proc's own sorting takes quadratic time.
void FlushInForm(Form form, std::vector<int32_t>& codes, std::string& text) {
  const auto order = [](int32_t code) { return PropertiesOf(code).combining_class; };
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::ranges::find(begin + 1, codes.end(), 0, order);
    if (end - begin > 1 && !std::ranges::is_sorted(begin, end, {}, order))
      std::ranges::stable_sort(begin, end, {}, order);
    begin = end;
  }
  if (form == Form::kComposed && codes.size() > 1) {
    constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kOptions));
  }
  for (const int32_t code : codes) AppendCharacter(code, text);
  codes.clear();
}

// Printable bytes stand for themselves, and the others for the characters from U+0100 on.
constexpr std::array<char16_t, 256> kLetterOfByte = [] {
  std::array<char16_t, 256> letters{};
  char16_t next = 0x100;
  for (char16_t byte = 0; byte < 0x100; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = printable ? byte : next++;
  }
  return letters;
}();

constexpr auto kByteOfLetter = [] {
  std::array<int16_t, std::ranges::max(kLetterOfByte) + 1> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 0x100; ++byte) bytes[kLetterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string_view LastCharacter(std::string_view text) {
  size_t start = text.size() - 1;
  while ((text[start] & 0xC0) == 0x80) --start;
  return text.substr(start);
}

void AppendCharacter(char32_t code, std::string& text) {
  if (code < 0x80) return text.push_back(static_cast<char>(code));
  std::array<uint8_t, 4> bytes{};
  const auto count = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  for (const uint8_t byte : std::span(bytes).first(count)) text.push_back(static_cast<char>(byte));
}

size_t PlausibleBytes(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return lead < 0x80 ? 1 : 0;
  const size_t most = std::min<size_t>(std::countl_one(lead), bytes.size());
  // The second byte rules out overlong forms, surrogates and what lies beyond U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < most; ++i, low = 0x80, high = 0xBF) {
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return i;
  }
  return most;
}

size_t ValidBytes(std::string_view bytes) { return utf8_range::SpanStructurallyValid(bytes); }

bool IsSpace(char32_t code) {
  if (code < 0x80) return absl::ascii_isspace(code);
  return code == 0x85 || HasCategory(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool IsNumber(char32_t code) {
  return code < 0x80 ? absl::ascii_isdigit(code)
                     : HasCategory(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool IsControl(char32_t code) {
  return code < 0x80 ? absl::ascii_iscntrl(code)
                     : HadCategory(code, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

// Here and below, two characters have changed their category since.
bool IsAccent(char32_t code) {
  if (code < 0x80 || code == 0x111C9) return false;
  return code == 0x1734 || code == 0x1171E || HadCategory(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN);
}

bool IsPunctuation(char32_t code) {
  if (code < 0x80) return absl::ascii_ispunct(code);
  return code == 0x166D || code == 0x111C9 || HadCategory(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

void AppendLowercase(char32_t code, std::string& text) {
  if (code < 0x80) return text.push_back(absl::ascii_tolower(code));
  AppendCharacter(utf8proc_tolower(static_cast<int32_t>(code)), text);
  if (code == U'İ') AppendCharacter(0x307, text);  // It keeps its dot.
}

std::string InForm(Form form, std::string_view text) {
  std::string result;
  result.reserve(text.size());
  std::vector<int32_t> codes;
  while (!text.empty()) {
    const char32_t code = TakeCharacter(text);
    // ASCII joins nothing before it, and only what is not ASCII after it.
    if (code < 0x80 ? text.empty() || absl::ascii_isascii(text[0]) : IsAmong(kAfterUnicode9, code)) {
      if (!codes.empty()) FlushInForm(form, codes, result);
      AppendCharacter(code, result);
      continue;
    }
    std::array<int32_t, 4> parts{};  // No canonical decomposition is longer.
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, nullptr);
    for (const int32_t part : std::span(parts).first(count)) codes.push_back(part);
  }
  FlushInForm(form, codes, result);
  return result;
}

void AppendByteLetters(std::string_view bytes, std::string& letters) {
  for (const char byte : bytes) {
    const char16_t letter = kLetterOfByte[static_cast<uint8_t>(byte)];
    if (letter >= 0x80) letters.push_back(static_cast<char>(0xC0 | letter >> 6));
    letters.push_back(static_cast<char>(letter < 0x80 ? letter : 0x80 | (letter & 0x3F)));
  }
}

void AppendLetterBytes(std::string_view token, std::string& bytes) {
  const size_t before = bytes.size();
  for (std::string_view rest = token; !rest.empty();) {
    const char32_t letter = TakeCharacter(rest);
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] < 0) {
      bytes.replace(before, std::string::npos, token);
      return;
    }
    bytes.push_back(static_cast<char>(kByteOfLetter[letter]));
  }
}

}  // namespace sluice::tokenizing

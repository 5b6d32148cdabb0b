#include "job/data/braces.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

// Each result is what bash's echo prints.
TEST(Braces, ExpandAsInAShell) {
  constexpr std::pair<std::string_view, std::string_view> kCases[] = {
      {"plain.tar", "plain.tar"},
      {"s-{008..011}.tar", "s-008.tar s-009.tar s-010.tar s-011.tar"},
      {"{8..11}", "8 9 10 11"},
      {"{0..10..5}", "0 5 10"},
      {"{9..010}", "009 010"},
      {"{10..05..2}", "10 08 06"},
      {"{7..7}", "7"},
      {"x{a..c}", "xa xb xc"},
      {"{train,val}/{0..1}", "train/0 train/1 val/0 val/1"},
      {"{a,b{1..2},{c,d}e}f", "af b1f b2f cef def"},
      {"a{,b}", "a ab"},
      {"/my{data/s-{0..1}", "/my{data/s-0 /my{data/s-1"},
      {"/my}data/s-{0..1}", "/my}data/s-0 /my}data/s-1"},
      {"/my{old,new/s-{0..1}", "/my{old,new/s-0 /my{old,new/s-1"},
      {"/{data}/a{}{0,1}", "/{data}/a{}0 /{data}/a{}1"},
      {"{x{a,b}}", "{xa} {xb}"},
      {"{1..}{1..b}{1...3}", "{1..}{1..b}{1...3}"}};
  for (const auto& [pattern, names] : kCases) {
    EXPECT_EQ(absl::StrJoin(ExpandBraces(pattern).value(), " "), names);
  }
}

TEST(Braces, RefuseAZeroByte) {
  EXPECT_TRUE(Refuses(ExpandBraces(std::string_view("a\0{1,2}", 7)).status(), {"no zero byte"}));
}

TEST(Braces, AreBounded) {
  EXPECT_EQ(ExpandBraces("{1..100000}").value().size(), 100000);
  for (const char* pattern :
       {"{0..100000}", "{0..999999999999999999}", "{0..999}{0..999}", "{x,{1..100000}}"}) {
    EXPECT_TRUE(Refuses(ExpandBraces(pattern).status(), {"at most 100000 names"})) << pattern;
  }
  EXPECT_TRUE(Refuses(ExpandBraces(std::string(1 << 16, 'x') + "{0..1024}").status(), {"67108864 bytes"}));
  EXPECT_TRUE(Refuses(ExpandBraces(std::string(33, '{')).status(), {"32 deep"}));
}

}  // namespace
}  // namespace sluice

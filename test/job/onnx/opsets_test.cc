// Operators as the specifications of earlier opsets define them.
#include <gmock/gmock.h>

#include <cmath>

#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

namespace sluice::test {
namespace {

using OldOpset = ScratchTest;
using Values = std::vector<double>;

ModelFile Old(int opset, const Shape& shape = {2, 3}) { return ModelFile(opset).Input("x", shape); }

// On the numbers from 1 to 6.
Tensor On(const ModelFile& file, const Shape& shape = {2, 3}) {
  return Must(file.Run({{"x", Tensor::Of<float>(shape, {1, 2, 3, 4, 5, 6})}}));
}

TEST_F(OldOpset, TakesAttributesThatBecameInputs) {
  EXPECT_EQ(ValuesOf(On(Old(6).Node("Clip", {"x"}, {"y"}, {{"max", 2.5F}}))),
            (Values{1, 2, 2.5, 2.5, 2.5, 2.5}));
  const ModelFile::Attributes slice{{"starts", Shape{1}}, {"ends", Shape{9}}, {"axes", Shape{1}}};
  EXPECT_EQ(ValuesOf(On(Old(9).Node("Slice", {"x"}, {"y"}, slice))), (Values{2, 3, 5, 6}));
  const ModelFile::Attributes pad{{"pads", Shape{0, 1, 0, 0}}, {"value", 9.0F}};
  EXPECT_EQ(ValuesOf(On(Old(10).Node("Pad", {"x"}, {"y"}, pad))), (Values{9, 1, 2, 3, 9, 4, 5, 6}));
  EXPECT_EQ(ValuesOf(On(Old(9).Node("TopK", {"x"}, {"y", "i"}, {{"k", 1}}))), (Values{3, 6}));
  EXPECT_EQ(On(Old(12).Node("Unsqueeze", {"x"}, {"y"}, {{"axes", Shape{1}}})).shape(), (Shape{2, 1, 3}));
  EXPECT_EQ(ValuesOf(On(Old(12).Node("Split", {"x"}, {"a", "y"}, {{"axis", 1}, {"split", Shape{2, 1}}}))),
            (Values{3, 6}));
  EXPECT_TRUE(
      Refused(Old(13).Node("Clip", {"x"}, {"y"}, {{"max", 2.5F}}).Load().status(), {"max is not supported"}));
}

TEST_F(OldOpset, BroadcastsFromAnAxis) {
  ModelFile file = Old(6).Store("w", Tensor::Of<float>({2}, {10, 20}));
  file.Node("Add", {"x", "w"}, {"y"}, {{"broadcast", 1}, {"axis", 0}});
  EXPECT_EQ(ValuesOf(On(file)), (Values{11, 12, 13, 24, 25, 26}));
}

TEST_F(OldOpset, SoftmaxSpansAllAxesFromItsOwn) {
  const Shape shape{1, 2, 3};
  const auto last = [&](int opset) {
    return On(Old(opset, shape).Node("Softmax", {"x"}, {"y"}, {{"axis", 1}}), shape).At(5);
  };
  EXPECT_NEAR(last(12), (1 - std::exp(-1)) / (1 - std::exp(-6)), 1e-6);
  EXPECT_NEAR(last(13), 1 / (1 + std::exp(-3)), 1e-6);
}

TEST_F(OldOpset, UpsampleRepeatsPixels) {
  const Shape shape{1, 1, 1, 6};
  ModelFile file = Old(9, shape).Store("s", Tensor::Of<float>({4}, {1, 1, 1, 1.5}));
  EXPECT_EQ(ValuesOf(On(file.Node("Upsample", {"x", "s"}), shape)), (Values{1, 1, 2, 3, 3, 4, 5, 5, 6}));
}

}  // namespace
}  // namespace sluice::test

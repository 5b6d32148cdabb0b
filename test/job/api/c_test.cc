// The C API. The Python package's tests cover it further.
#include "job/c.h"

#include <gmock/gmock.h>

#include "test/job/files/scratch.h"

namespace sluice::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Empty after a success.
std::string Said(sluice_error* error) {
  if (error == nullptr) return "";
  std::string message = sluice_error_message(error);
  EXPECT_NE(sluice_error_is_invalid(error), 0) << message;
  sluice_error_free(error);
  return message;
}

// Fits y = wx + b to the point (2, 5).
class CApi : public ScratchTest {
 protected:
  static constexpr char kJob[] =
      "{model: {mlp: {widths: [1, 1]}}, loss: mse, optimizer: {sgd: {lr: 0.01}}, device: cpu, threads: 1}";

  void TearDown() override {
    sluice_close(model_);
    ScratchTest::TearDown();
  }

  std::string Open(const char* job = kJob) {
    return Said(sluice_open(job, &batch_, SLUICE_THIS_PROCESS, &model_));
  }

  float Prediction() {
    const sluice_tensors inputs{1, columns_};
    sluice_tensors* outputs = nullptr;
    if (const std::string error = Said(sluice_predict(model_, &inputs, 0, &outputs)); !error.empty())
      throw std::runtime_error(error);
    const float value = *static_cast<const float*>(outputs->items[0].value->data);
    sluice_tensors_free(outputs);
    return value;
  }

  std::string Step() {
    sluice_tensors* outputs = nullptr;
    const std::string error = Said(sluice_step(model_, &batch_, 0, &outputs));
    sluice_tensors_free(outputs);
    return error;
  }

  float x_ = 2;
  float y_ = 5;
  int64_t shape_[2] = {1, 1};
  DLTensor input_{&x_, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape_, nullptr, 0};
  DLTensor target_{&y_, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape_, nullptr, 0};
  sluice_tensor columns_[2] = {{"input", &input_}, {"target", &target_}};
  sluice_tensors batch_{2, columns_};
  sluice_model* model_ = nullptr;
};

// A step takes 2 lr (x² + 1) of the error away.
TEST_F(CApi, TrainsPredictsAndRestores) {
  ASSERT_EQ(Open(), "");
  int64_t step = 7;
  ASSERT_EQ(Said(sluice_restore(model_, "saved", &step)), "");
  EXPECT_EQ(step, -1);
  const float first = Prediction();
  ASSERT_EQ(Step(), "");
  const float second = Prediction();
  EXPECT_NEAR(second - y_, 0.9 * (first - y_), 1e-5);
  ASSERT_EQ(Said(sluice_save(model_, "saved")), "");
  ASSERT_EQ(Step(), "");
  ASSERT_EQ(Said(sluice_restore(model_, "saved", &step)), "");
  EXPECT_EQ(step, 1);
  EXPECT_EQ(Prediction(), second);
}

TEST_F(CApi, RefusesBadArgumentsAndCarriesOn) {
  EXPECT_THAT(Open(nullptr), HasSubstr("job"));
  EXPECT_THAT(Open("{modle: {}}"), HasSubstr("modle"));
  EXPECT_THAT(Open("{model: {mlp: {widths: [1, 1]}}, epochs: 2}"),
              AllOf(HasSubstr("epochs"), HasSubstr("sluice run")));
  EXPECT_THAT(Step(), HasSubstr("model"));
  ASSERT_EQ(Open(), "");
  const float before = Prediction();
  EXPECT_THAT(Said(sluice_step(model_, &batch_, 0, nullptr)), HasSubstr("outputs"));
  EXPECT_THAT(Said(sluice_save_onnx(model_, "m.onnx")), HasSubstr("built in"));
  input_.dtype.code = kDLComplex;
  EXPECT_THAT(Step(), HasSubstr("input"));
  input_.dtype.code = kDLFloat;
  columns_[1].value = nullptr;
  EXPECT_THAT(Step(), HasSubstr("tensor 1 has a null"));
  columns_[1] = {"input", &target_};
  EXPECT_THAT(Step(), HasSubstr("input"));
  EXPECT_EQ(Prediction(), before);
}

}  // namespace
}  // namespace sluice::test

#include <dlpack/dlpack.h>

#include <array>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

// Another library's f32 [2,3].
struct Foreign {
  Foreign() {
    managed.version = {1, 0};
    managed.manager_ctx = this;
    managed.deleter = [](DLManagedTensorVersioned* self) {
      ++static_cast<Foreign*>(self->manager_ctx)->deletions;
    };
    managed.dl_tensor = {elements.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 4};
  }

  std::array<float, 7> elements{0, 1, 2, 3, 4, 5, 6};
  std::array<int64_t, 2> shape{2, 3};
  std::array<int64_t, 2> strides{3, 1};
  DLManagedTensorVersioned managed{};
  int deletions = 0;
};

TEST(DLPack, APredictorReadsAndWritesAnotherLibrarysMemory) {
  const auto model = [](const Scope&, const Inputs& in) -> Outputs { return {{"y", in["x"] * 2}}; };
  const Predictor predictor = Must(CpuJob(model).Input("x", {2, 3}).CompilePredictor());
  Foreign x;
  Foreign y;
  {
    const Tensors inputs{{"x", Must(FromDLPack(&x.managed))}};
    EXPECT_EQ(inputs.at("x").data(), &x.elements[1]);
    Must(predictor.Run(inputs, {{"y", Must(FromDLPack(&y.managed))}}));
    EXPECT_EQ(x.deletions, 0);
  }
  EXPECT_EQ(y.elements, (std::array<float, 7>{0, 2, 4, 6, 8, 10, 12}));
  EXPECT_EQ(x.deletions, 1);
  EXPECT_EQ(y.deletions, 1);
}

TEST(DLPack, EachTypeHasTheSpecificationsCodeAndComesBack) {
  const std::map<DType, std::pair<int, int>> codes{
      {DType::kF32, {2, 32}}, {DType::kF64, {2, 64}}, {DType::kF16, {2, 16}}, {DType::kBF16, {4, 16}},
      {DType::kI64, {0, 64}}, {DType::kI32, {0, 32}}, {DType::kU8, {1, 8}},   {DType::kBool, {6, 8}}};
  for (const auto& [dtype, code] : codes) {
    for (const Shape& shape : {Shape{}, Shape{2, 0}, Shape{2, 1, 3}}) {
      const Tensor tensor(dtype, shape);
      DLManagedTensorVersioned* managed = ToDLPack(tensor);
      EXPECT_EQ(managed->version.major, 1);
      EXPECT_EQ((std::pair<int, int>(managed->dl_tensor.dtype.code, managed->dl_tensor.dtype.bits)), code);
      for (const Tensor& back : {Must(FromDLPack(managed)), Must(FromDLPack(ToUnversionedDLPack(tensor)))}) {
        EXPECT_EQ(back.dtype(), dtype);
        EXPECT_EQ(back.shape(), shape);
        EXPECT_TRUE(tensor.size() == 0 || back.data() == tensor.data());
      }
    }
  }
}

TEST(DLPack, ALentTensorLivesUntilItsDeleterIsCalled) {
  auto memory = std::make_shared<float[]>(24);
  const std::weak_ptr<void> alive = memory;
  DLManagedTensor* managed = ToUnversionedDLPack(Tensor(DType::kF32, {2, 3, 4}, std::move(memory)));
  EXPECT_EQ(Shape(managed->dl_tensor.strides, managed->dl_tensor.strides + 3), (Shape{12, 4, 1}));
  EXPECT_FALSE(alive.expired());
  managed->deleter(managed);
  EXPECT_TRUE(alive.expired());
}

TEST(DLPack, PinnedMemoryAndAnyStrideOfAnAxisOfOneAreTaken) {
  Foreign row;
  row.shape = {1, 3};
  row.strides = {77, 1};
  row.managed.dl_tensor.device.device_type = kDLCUDAHost;
  EXPECT_EQ(ValuesOf(Must(FromDLPack(&row.managed))), (std::vector<double>{1, 2, 3}));
}

TEST(DLPack, AGpusMemoryPassesThroughButIsNeverReadByTheHost) {
  Foreign foreign;
  foreign.managed.dl_tensor.device = {kDLCUDA, 1};
  const Tensor tensor = Must(FromDLPack(&foreign.managed));
  DLManagedTensorVersioned* lent = ToDLPack(tensor);
  const DLTensor& original = foreign.managed.dl_tensor;
  EXPECT_EQ(lent->dl_tensor.data, static_cast<char*>(original.data) + original.byte_offset);
  EXPECT_EQ(lent->dl_tensor.device.device_type, kDLCUDA);
  EXPECT_EQ(lent->dl_tensor.device.device_id, 1);
  lent->deleter(lent);

  EXPECT_THROW(tensor.At(0), std::invalid_argument);
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"y", in["x"] + scope.Parameter("w", {2, 3}, Initializer::Constant(0))}};
  };
  Predictor predictor = Must(CpuJob(model).Input("x", {2, 3}).CompilePredictor());
  EXPECT_TRUE(Refused(predictor.Run({{"x", tensor}}).status(), {"on GPU 1", "runs on the CPU"}));
  EXPECT_TRUE(Refused(predictor.SetWeights({{"w", tensor}}), {"w is on GPU 1"}));
}

TEST(DLPack, WhatWouldNeedACopyIsRefusedAndFreed) {
  const std::map<std::string, void (*)(Foreign&)> faults{
      {"strides [1,2]", [](Foreign& f) { f.strides = {1, 2}; }},
      {"device of type 10", [](Foreign& f) { f.managed.dl_tensor.device.device_type = kDLROCM; }},
      {"type code 0 with 16 bits", [](Foreign& f) { f.managed.dl_tensor.dtype = {kDLInt, 16, 1}; }},
      {"4 lanes", [](Foreign& f) { f.managed.dl_tensor.dtype.lanes = 4; }},
      {"no multiple of 4", [](Foreign& f) { f.managed.dl_tensor.byte_offset = 2; }},
      {"shape [-2,3]", [](Foreign& f) { f.shape[0] = -2; }},
      {"no data", [](Foreign& f) { f.managed.dl_tensor.data = nullptr; }},
      {"version 2", [](Foreign& f) { f.managed.version.major = 2; }}};
  for (const auto& [message, spoil] : faults) {
    Foreign foreign;
    spoil(foreign);
    EXPECT_TRUE(Refused(FromDLPack(&foreign.managed).status(), {message}));
    EXPECT_EQ(foreign.deletions, 1) << message;
  }
  EXPECT_TRUE(Refused(FromDLPack(static_cast<DLManagedTensor*>(nullptr)).status(), {"null"}));
}

TEST(DLPack, AReadOnlyTensorIsNeverWritten) {
  const Tensor original = Tensor::Of<float>({1}, {3});
  DLManagedTensorVersioned* given = ToDLPack(original);
  given->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  const Tensor tensor = Must(FromDLPack(given));

  const Model negate = [](const Scope& /*scope*/, const Inputs& in) -> Outputs { return {{"y", -in["x"]}}; };
  const Predictor predictor = Must(CpuJob(negate).Input("x", {1}).CompilePredictor());
  EXPECT_EQ(Must(predictor.Run({{"x", tensor}})).at("y").At(0), -3);
  EXPECT_TRUE(Refused(predictor.Run({{"x", original}}, {{"y", tensor}}), {"\"y\"", "read-only"}));
  EXPECT_EQ(original.At(0), 3);

  EXPECT_TRUE(Must(FromDLPack(ToDLPack(tensor))).read_only());
  const Tensor unversioned = Must(FromDLPack(ToUnversionedDLPack(tensor)));
  EXPECT_NE(unversioned.data(), original.data());
  EXPECT_EQ(unversioned.At(0), 3);
}

}  // namespace
}  // namespace sluice::test

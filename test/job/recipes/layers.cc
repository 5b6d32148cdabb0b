// Layers and losses beside PyTorch's.
#include "test/job/recipes/recipe.h"

namespace sluice::test {
namespace {

using Given = std::function<Value(const char* name)>;
using Layer = std::function<Value(const Scope&, const Given&)>;

Value JoinedStates(Value output, const std::vector<Value>& states) {
  std::vector<Value> parts{Flatten(output)};
  for (const Value state : states) parts.push_back(Flatten(Transpose(state, {1, 0, 2})));
  return Concat(parts, 1);
}

std::map<std::string, Layer> Layers() {
  std::map<std::string, Layer> layers{
      {"lstm",
       [](const Scope& scope, const Given& in) {
         const nn::Recurrence all =
             nn::Lstm(scope, in("x"), 4,
                      {.layers = 2, .bidirectional = true, .hidden = in("hidden"), .cell = in("cell")});
         return JoinedStates(all.output, {all.hidden, all.cell});
       }},
      {"gru",
       [](const Scope& scope, const Given& in) {
         const nn::Recurrence all = nn::Gru(scope, in("x"), 4);
         return JoinedStates(all.output, {all.hidden});
       }},
      {"silu", [](const Scope&, const Given& in) { return Silu(in("x") * 10); }},
      {"detach", [](const Scope&, const Given& in) { return in("x") * Exp(Detach(in("x"))); }},
      {"bce",
       [](const Scope&, const Given& in) { return BinaryCrossEntropy(in("x") * 20, Sigmoid(in("t"))); }}};
  for (const bool flag : {false, true}) {
    const std::string digit = flag ? "1" : "0";
    layers["pool" + digit] = [=](const Scope&, const Given& in) {
      return nn::AvgPool2d(in("x"), 3, {2, 1}, flag);
    };
    layers["resize" + digit] = [=](const Scope&, const Given& in) {
      return nn::ResizeBilinear(in("x"), 12, 3, flag);
    };
    for (const bool weighted : {false, true}) {
      CrossEntropyOptions options{.label_smoothing = flag ? 0.2 : 0, .class_axis = 1};
      if (weighted) options.class_weights = {1, 3, 0.5};
      const std::string digits = digit + (weighted ? "1" : "0");
      layers["soft" + digits] = [=](const Scope&, const Given& in) {
        return CrossEntropy(in("x"), Softmax(in("t"), 1), options);
      };
      options.ignore = 7;
      layers["labels" + digits] = [=](const Scope& scope, const Given& in) {
        return CrossEntropy(in("x"), scope.Constant(Tensor::Of<int64_t>({2, 4}, {0, 2, 7, 1, 1, 7, 2, 2})),
                            options);
      };
    }
  }
  return layers;
}

}  // namespace

void ExpectPyTorchsLayers(DeviceKind device) {
  const Tensors all = Must(LoadSafetensors("test/job/recipes/files/layers.safetensors"));
  for (const auto& [name, layer] : Layers()) {
    SCOPED_TRACE(name);
    const Tensors own = Below(all, name + "/");
    const auto model = [&](const Scope& scope, const Inputs&) {
      const Value y = layer(scope, [&](const char* input) {
        return scope.Parameter(input, own.at(std::string("first/") + input).shape(), {});
      });
      return Outputs{{"y", y}, {"loss", Sum(y * scope.Constant(own.at("dy")))}};
    };
    Program program =
        Must(CpuJob(model).Device(device).Minimize("loss", Sgd()).ReportGradients("*").Compile());
    Must(program.SetWeights(Below(own, "first/")));
    const Results results = Must(program.Step({}));
    for (const auto& [output, expected] : own) {
      if (output == "y" || output.starts_with("gradient/")) {
        EXPECT_TRUE(Near({{output, Must(results.Get(output))}}, {{output, expected}}, 1e-5));
      }
    }
  }
}

}  // namespace sluice::test

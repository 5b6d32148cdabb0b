#include "job/scope.h"

#include "core/backend/host_tensor.h"
#include "job/record/recorder.h"

namespace sluice {

Shape Value::shape() const { return Recorder::Current().TypeOf(*this).shape; }
DType Value::dtype() const { return Recorder::Current().TypeOf(*this).dtype; }

int64_t Value::dim(int axis) const {
  const Shape sizes = shape();
  const int64_t index = axis < 0 ? axis + std::ssize(sizes) : axis;
  if (index >= 0 && index < std::ssize(sizes)) return sizes[index];
  Recorder::Current().Refuse("a tensor of shape ", ToString(sizes), " has no axis ", axis);
  return 1;  // Harmless in whatever the model computes from it before it returns.
}

Scope Scope::operator/(const Name& name) const {
  Scope inner(name_.empty() ? name.text : name_ + "." + name.text, name.caller);
  inner.evaluating_ = evaluating_;
  return inner;
}

Scope Scope::Block(const Name& name) const {
  Scope block = *this / name;
  Recorder::At(block).MarkBlock();
  return block;
}

Scope Scope::Evaluating() const {
  Scope same = *this;
  same.evaluating_ = true;
  return same;
}

bool Scope::training() const { return Recorder::At(*this).training(); }

Value Scope::Parameter(std::string_view name, const Shape& shape, const Initializer& initializer) const {
  return Recorder::At(*this).FindVariable(name, {DType::kF32, shape}, Variable::Kind::kParameter,
                                          initializer);
}

Value Scope::Statistic(std::string_view name, const Shape& shape, const Initializer& initializer,
                       DType dtype) const {
  return Recorder::At(*this).FindVariable(name, {dtype, shape}, Variable::Kind::kStatistic, initializer);
}

Value Scope::State(std::string_view name, const Shape& shape, const Initializer& initializer,
                   DType dtype) const {
  return Recorder::At(*this).FindVariable(name, {dtype, shape}, Variable::Kind::kState, initializer);
}

void Scope::Assign(std::string_view name, Value value) const { Recorder::At(*this).Assign(name, value); }

Value Scope::Constant(const Tensor& tensor) const {
  Recorder& recorder = Recorder::At(*this);
  if (const absl::Status status = CheckOnHost("a constant", tensor); !status.ok())
    return recorder.Refuse(status.message());
  return recorder.Wrap(
      recorder.graph().AddConstant(IsFloat(tensor.dtype()) ? tensor.Cast(DType::kF32) : tensor));
}

void Scope::Fail(std::string_view message) const { Recorder::At(*this).Refuse(message); }

Value Inputs::operator[](
    const Scope::Name& name) const {  // NOLINT(readability-convert-member-functions-to-static)
  return Recorder::At(Value(), name.caller).Input(name.text);
}

}  // namespace sluice

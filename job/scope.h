// What a model is written with. A model is a function that is called once for each mode and set of input
// shapes.
//
// Nothing here returns an error: the first one is kept, and JobBuilder::Compile returns it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <source_location>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/initializer.h"
#include "core/tensor.h"

namespace sluice {

class Recorder;

// The line that called a function, which errors quote. C++ leaves it to its default; another language's
// binding gives its own.
class Caller {
 public:
  Caller() = default;
  // `file` must last until the model function returns.
  constexpr Caller(const char* file, int line) : file_(file), line_(line) {}
  // NOLINTNEXTLINE(google-explicit-constructor): it is the same fact.
  constexpr Caller(std::source_location place) : Caller(place.file_name(), static_cast<int>(place.line())) {}
  static constexpr Caller current(std::source_location place = std::source_location::current()) {
    return place;
  }

  const char* file_name() const { return file_; }
  int line() const { return line_; }

 private:
  const char* file_ = "";
  int line_ = 0;
};

// A whole tensor in the model, as if on one device. Valid only until the model function returns.
class Value {
 public:
  Value() = default;

  Shape shape() const;
  // The size of one axis; a negative one counts from the end.
  int64_t dim(int axis) const;
  DType dtype() const;

 private:
  friend class Recorder;
  int64_t recording_ = 0;
  int32_t id_ = -1;
};

// A place in the model's tree of names. `scope / "layer1" / 0` holds the variable "layer1.0.weight".
class Scope {
 public:
  struct Name {
    // NOLINTBEGIN(google-explicit-constructor): conversions are how `/` learns its caller.
    Name(const char* text, Caller caller = Caller::current()) : text(text), caller(caller) {}
    Name(std::string text, Caller caller = Caller::current()) : text(std::move(text)), caller(caller) {}
    template <typename Index>
      requires std::is_integral_v<Index>
    Name(Index index, Caller caller = Caller::current()) : text(std::to_string(index)), caller(caller) {}
    // NOLINTEND(google-explicit-constructor)
    std::string text;
    Caller caller;
  };

  Scope operator/(const Name& name) const;

  // The same, for one of the blocks between which pipeline stages and recomputation are cut. A name that is a
  // number is one already.
  Scope Block(const Name& name) const;
  // This place, but here and below it layers run as in evaluation, as after PyTorch's eval().
  Scope Evaluating() const;

  // False while the model is built for evaluation, and in a scope that is Evaluating.
  bool training() const;

  // A weight that the optimizer trains. Asking for a name again gives the same one.
  Value Parameter(std::string_view name, const Shape& shape, const Initializer& initializer) const;
  // A weight that only Assign changes, such as a running mean.
  Value Statistic(std::string_view name, const Shape& shape, const Initializer& initializer,
                  DType dtype = DType::kF32) const;
  // Like a Statistic, but no weight, as a cache of keys and values is none. Predictors keep it too,
  // checkpoints hold it, and ResetState gives it its first values again.
  Value State(std::string_view name, const Shape& shape,
              const Initializer& initializer = Initializer::Constant(0), DType dtype = DType::kF32) const;
  // Gives a Statistic or State its value for the next step. Asking for it again in this step gives `value`.
  void Assign(std::string_view name, Value value) const;

  // Floats of any width become f32.
  Value Constant(const Tensor& tensor) const;

  // Makes Compile fail with this message, after the scope's name and line.
  void Fail(std::string_view message) const;

 private:
  friend class Recorder;
  Scope(std::string name, Caller caller) : name_(std::move(name)), caller_(caller) {}

  std::string name_;
  Caller caller_;
  bool evaluating_ = false;
};

// The tensors that JobBuilder::Input declared.
class Inputs {
 public:
  Value operator[](const Scope::Name& name) const;

 private:
  friend class Recorder;
  Inputs() = default;
};

using Outputs = std::map<std::string, Value>;
using Model = std::function<Outputs(Scope, const Inputs&)>;

}  // namespace sluice

// An op's compile-time parameters: one plain struct, which the op's header declares.
#pragma once

#include <any>
#include <span>
#include <string>
#include <typeinfo>

#include "core/backend/fields.h"
#include "core/tensor.h"

namespace sluice {

// What can be done with a struct of attributes by code that does not know it.
struct AttrsType {
  const std::type_info& id;
  void* (*find)(std::any& held, const std::type_info& type);
  Shape* (*shape)(std::any& held);
  fields::Words (*encode)(const std::any& held);
  std::any (*decode)(std::span<const int64_t> words);
  std::string (*print)(const std::any& held);
};

template <fields::Struct T>
inline constexpr AttrsType kAttrsType{
    .id = typeid(T),
    .find = [](std::any& held,
               const std::type_info& type) { return fields::Find(std::any_cast<T&>(held), type); },
    .shape = []([[maybe_unused]] std::any& held) -> Shape* {
      if constexpr (requires { &T::shape; }) return &std::any_cast<T&>(held).shape;
      return nullptr;
    },
    .encode = [](const std::any& held) { return fields::Encoded(std::any_cast<const T&>(held)); },
    .decode = [](std::span<const int64_t> words) { return std::any(fields::Decoded<T>(words)); },
    .print = [](const std::any& held) { return fields::PrintFields(std::any_cast<const T&>(held)); }};

// Ops that have something in common have a field of one struct type for it, such as ops::Rounding. So a pass
// asks for that trait, and need not know the op.
class Attrs {
 public:
  Attrs() = default;
  template <fields::Struct T>
  Attrs(T held) : type_(&kAttrsType<T>), held_(std::move(held)) {}  // NOLINT(google-explicit-constructor)
  Attrs(const AttrsType& type, std::span<const int64_t> words) : type_(&type), held_(type.decode(words)) {}

  // The whole struct or a trait of it, or null if it has none of that type.
  template <fields::Struct T>
  T* Find() {
    return type_ == nullptr ? nullptr : static_cast<T*>(type_->find(held_, typeid(T)));
  }
  template <fields::Struct T>
  const T* Find() const {
    return const_cast<Attrs*>(this)->Find<T>();
  }
  template <fields::Struct T>
  bool Has() const {
    return Find<T>() != nullptr;
  }
  // Asking for one that it does not have is our bug.
  template <fields::Struct T>
  T& As() {
    return *static_cast<T*>(Expect(typeid(T)));
  }
  template <fields::Struct T>
  const T& As() const {
    return *static_cast<const T*>(const_cast<Attrs*>(this)->Expect(typeid(T)));
  }

  // The field `shape`, which is the first output's in any struct that has it; or null.
  const Shape* shape() const;
  // A copy in which that field, if there is one, has this value.
  Attrs WithShape(Shape shape) const;

  bool Holds(const AttrsType* type) const;
  fields::Words Encode() const { return type_ == nullptr ? fields::Words() : type_->encode(held_); }
  bool operator==(const Attrs& other) const { return Holds(other.type_) && Encode() == other.Encode(); }
  friend std::string ToString(const Attrs& attrs);

 private:
  void* Expect(const std::type_info& type);

  const AttrsType* type_ = nullptr;
  std::any held_;
};

}  // namespace sluice

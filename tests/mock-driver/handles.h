// Opaque handles. Values are never reused, so a stale or wrongly typed handle is always detected.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "call.h"

namespace mock_driver {

using Handle = void*;

inline Handle allocate_handle() {
  static uintptr_t last_value = 0x1000;  // above the special stream handles
  return reinterpret_cast<Handle>(last_value += 0x10);
}

// Casts `handle` to the type that the driver's header declares, and writes it to `out`.
template <class T>
void store_handle(T* out, Handle handle) {
  *out = static_cast<T>(handle);
}

template <class T>
class HandleTable {
 public:
  explicit HandleTable(const char* type_name) : type_name_(type_name) {}

  Handle add(T object) {
    return objects_.emplace(allocate_handle(), std::move(object)).first->first;
  }

  T& operator[](Handle handle) { return find_entry(handle)->second; }

  void remove(Handle handle) { objects_.erase(find_entry(handle)); }

  auto begin() { return objects_.begin(); }
  auto end() { return objects_.end(); }

 private:
  auto find_entry(Handle handle) {
    const auto entry = objects_.find(handle);
    if (entry == objects_.end()) raise_fault("%p is not a live %s", handle, type_name_);
    return entry;
  }

  const char* type_name_;
  // Never destroyed: other threads and exit handlers may call the driver during process exit.
  std::map<Handle, T>& objects_ = *new std::map<Handle, T>;
};

}  // namespace mock_driver

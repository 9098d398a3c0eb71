// A vector that holds its first few items in itself. Most calls are of one tensor among few ranks,
// and allocating their lists would take as long as exchanging their data. The standard library has
// no such vector, and Boost's would be one more thing to install before a build.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <utility>
#include <vector>

namespace hvd {

template <class T, std::size_t kInline>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(std::size_t count) { resize(count); }
  SmallVector(std::size_t count, const T& value) : SmallVector(count) {
    std::ranges::fill(*this, value);
  }
  template <std::random_access_iterator Iterator>
  SmallVector(Iterator first, Iterator last) : SmallVector(last - first) {
    std::copy(first, last, begin());
  }
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}

  std::size_t size() const { return many_.empty() ? count_ : many_.size(); }
  bool empty() const { return size() == 0; }
  T* data() { return many_.empty() ? few_.data() : many_.data(); }
  const T* data() const { return many_.empty() ? few_.data() : many_.data(); }
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size(); }
  const T* end() const { return data() + size(); }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }
  T& back() { return end()[-1]; }
  const T& back() const { return end()[-1]; }

  void resize(std::size_t count) {
    if (many_.empty() && count <= kInline) {
      while (count_ > count) few_[--count_] = T{};
      count_ = count;
      return;
    }
    many_.resize(count);
    for (; count_ > 0; --count_) many_[count_ - 1] = std::exchange(few_[count_ - 1], T{});
  }
  T& emplace_back() {
    resize(size() + 1);
    return back();
  }
  void push_back(T item) { emplace_back() = std::move(item); }
  void clear() { resize(0); }

  bool operator==(const SmallVector& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<T, kInline> few_{};
  std::size_t count_ = 0;  // of those
  std::vector<T> many_;    // all the items, once they are too many
};

// An item for each rank of a process set.
template <class T>
using PerRank = SmallVector<T, 4>;

}  // namespace hvd

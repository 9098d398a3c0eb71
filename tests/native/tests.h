#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
#include <source_location>

namespace hvd::tests {

void test_engine();
void test_leaving();
void test_peer_writes();

// Each runs one case, which the seed decides.
void test_decoder(unsigned seed);
void test_matcher(unsigned seed);
void test_job(unsigned seed);
void test_tcp(unsigned seed);

inline void check(bool holds, std::source_location at = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "\n%s:%u: check failed\n", at.file_name(), at.line());
  std::abort();
}

class Random : public std::mt19937 {
 public:
  using std::mt19937::mt19937;
  int below(std::size_t limit) { return static_cast<int>((*this)() % limit); }
};

}  // namespace hvd::tests

// Usage: native_tests [seeds]
#include <string>

#include "tests.h"

int main(int count, char** arguments) {
  using namespace hvd::tests;
  constexpr unsigned kQuickCasesPerSeed = 50;
  const unsigned seeds = count > 1 ? std::stoul(arguments[1]) : 10;
  test_engine();
  test_leaving();
  test_peer_writes();
  for (unsigned seed = 0; seed < seeds; ++seed) {
    std::fprintf(stderr, "\rseed %u", seed);
    for (unsigned i = 0; i < kQuickCasesPerSeed; ++i) {
      test_decoder((seed * kQuickCasesPerSeed) + i);
      test_matcher((seed * kQuickCasesPerSeed) + i);
    }
    test_job(seed);
    test_tcp(seed);
  }
  std::fprintf(stderr, "\rclean for %u seeds\n", seeds);
}

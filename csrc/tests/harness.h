// A minimal test runner: `program` runs every test, and `program NAME...` runs some.
#pragma once

#include <algorithm>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

namespace testing {

inline std::map<std::string, void (*)()>& registry() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

// NaN on either side is never close.
inline bool is_close(double actual, double expected, double tolerance) {
  return actual - expected <= tolerance && expected - actual <= tolerance;
}

inline int run(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const auto& [name, test] : registry()) {
    if (argc > 1 && std::find(argv + 1, argv + argc, name) == argv + argc) continue;
    try {
      test();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("%s: %s\n", name.c_str(), error.what());
      ++failed;
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed < std::max(argc - 1, 1);
}

}  // namespace testing

// CMake makes one ctest entry of each line that starts with this macro.
#define TEST(name)                                            \
  static void test_##name();                                  \
  [[maybe_unused]] static const bool registered_##name =      \
      testing::registry().emplace(#name, test_##name).second; \
  static void test_##name()

#define CHECK(condition) \
  if (!(condition)) throw std::runtime_error("line " + std::to_string(__LINE__) + ": " #condition)

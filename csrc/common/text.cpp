#include "common/text.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

namespace hvd {

std::string explain(std::string_view operation, int rank, const std::string& problem) {
  return std::string(operation) + " on rank " + std::to_string(rank) + ": " + problem;
}

std::string ranks_text(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    std::size_t last = i;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += (i > 0 ? ", " : "") + std::to_string(ranks[i]);
    if (last > i + 1) {
      text += '-' + std::to_string(ranks[last]);
      i = last;
    }
  }
  return text;
}

std::string list_text(std::span<const std::int64_t> values) {
  std::string text = "[";
  for (const std::int64_t value : values) {
    text += (text.size() > 1 ? ", " : "") + std::to_string(value);
  }
  return text + "]";
}

std::string real_text(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

std::string fixed_text(double value, int decimals) {
  std::array<char, 64> text{};
  return {text.data(),
          std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed, decimals).ptr};
}

std::string bytes_text(std::uint64_t bytes) {
  constexpr std::array kUnits{" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  const int unit = bytes == 0 ? 0 : (static_cast<int>(std::bit_width(bytes)) - 1) / 10;
  const std::string amount = fixed_text(std::ldexp(static_cast<double>(bytes), -10 * unit), 1);
  return amount.substr(0, amount.rfind(".0")) + kUnits.at(unit);
}

std::string escaped(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result;
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || code == 0x7f) {
      result += {'\\', 'u', '0', '0', kHex[code >> 4], kHex[code & 0xf]};
      continue;
    }
    if (character == '"' || character == '\\') result += '\\';
    result += character;
  }
  return result;
}

}  // namespace hvd

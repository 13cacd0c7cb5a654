// Compiles a scan anew for each short row length, so that a tile can keep its planes in registers.
//
// `Scan::fix(rounds, form)` overwrites the scan's own settings with the values that they are known
// to have. Inlined with constant arguments, that removes the window, the tests of what is wanted
// and the loop counters from the one copy of the recurrence. It changes no arithmetic, so a row
// gets the same bits as from the general scan.
#pragma once

#include <type_traits>
#include <utility>

#include "math/row_scan.h"

namespace fastexit {

// float64 is for checking, and is kept quick to compile.
template <class Scan>
constexpr int kFixedForms = std::is_same_v<typename Scan::Real, float> ? Scan::kForms : 0;

template <int... kRounds>
struct RoundCounts {
  template <class Scan>
  static bool serve(const Scan& op) {
    return kFixedForms<Scan> > 0 && op.has_plain_window() && ((op.rounds() == kRounds) || ...);
  }

  // For a scan that these serve, calls `visit(rounds, form)` with two integral constants.
  template <class Scan, class Visit>
  static void dispatch(const Scan& op, Visit visit) {
    static_assert(kFixedForms<Scan> <= 2);
    if constexpr (kFixedForms<Scan> > 0) {
      [[maybe_unused]] const auto with_rounds = [&](auto rounds) {
        if (op.rounds() != rounds) return;
        op.form() ? visit(rounds, std::integral_constant<int, kFixedForms<Scan> - 1>{})
                  : visit(rounds, std::integral_constant<int, 0>{});
      };
      (with_rounds(std::integral_constant<int, kRounds>{}), ...);
    }
  }
};

}  // namespace fastexit

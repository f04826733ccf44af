#include "recurrent/operations.h"

#include <cmath>
#include <iterator>
#include <utility>

#include "functions.h"
#include "halves.h"

namespace jaxops::recurrent {
namespace {

// One row of an elementwise operation. A masked store is slow, and stalls the load that follows it.
// So the last vector overlaps the one before, where there is one.
template <class F, class... Sources>
JAXOPS_INLINE void map_row(F f, Index width, float* to, Sources... from) {
  if (width < kLanes) return store_first(to, f(load_first(from, width)...), width);
  const Index last = width - kLanes;
  for (Index j = 0; j < last; j += kLanes) store(to + j, f(load(from + j)...));
  store(to + last, f(load(from + last)...));
}

template <class F, int... n>
[[gnu::flatten]] void map_rows(const Linked& in, const Rows& rows) {
  const Index width = in.width, count = rows.count;
  const Matrix result = in.result.at(rows, width);
  const Matrix sources[] = {in.sources[n].at(rows, width)...};
  for (Index row = 0; row < count; ++row) map_row(F{}, width, result[row], sources[n][row]...);
}

constexpr auto kCopy = [](Vector x) { return x; };

template <class T>
[[gnu::flatten]] void load_rows(const Linked& in, const Rows& rows) {
  const Matrix to = in.result.at(rows, in.width);
  const View<const T> from = {static_cast<const T*>(in.array->data) + in.column, 0, in.array->cols};
  for (Index row = 0; row < to.rows; ++row) {
    map_row(kCopy, to.cols, to[row], from[rows.positions[row]]);
  }
}

template <class T>
[[gnu::flatten]] void store_rows(const Linked& in, const Rows& rows) {
  const View<T> to = {static_cast<T*>(in.array->data) + in.column, 0, in.array->cols};
  const Matrix from = in.sources[0].at(rows, in.width);
  for (Index row = 0; row < from.rows; ++row) {
    if constexpr (std::is_same_v<T, float>) {
      map_row(kCopy, from.cols, to[rows.positions[row]], from[row]);
    } else {
      store_row(to[rows.positions[row]], from[row], from.cols);
    }
  }
}

[[gnu::flatten]] void broadcast_rows(const Linked& in, const Rows& rows) {
  const Matrix to = in.result.at(rows, in.width), from = in.sources[0].at(rows, 1);
  for (Index row = 0; row < to.rows; ++row) {
    map_row([x = broadcast(*from[row])] { return x; }, to.cols, to[row]);
  }
}

template <Op kOp>
[[gnu::flatten]] void reduce_rows(const Linked& in, const Rows& rows) {
  const auto combine = [](Vector a, Vector b) {
    return kOp == kReduceSum ? a + b : kOp == kReduceMax ? maximum(a, b) : minimum(a, b);
  };
  const Vector identity = broadcast(kOp == kReduceSum   ? 0
                                    : kOp == kReduceMax ? -kInfinity
                                                        : kInfinity);
  const Matrix to = in.result.at(rows, 1), from = in.sources[0].at(rows, in.width);
  for (Index row = 0; row < to.rows; ++row) {
    Vector total = identity;
    for_each_vector(from.cols, [&](Lanes at) {
      total = combine(total, lane_numbers() < at.count ? at.load(from[row]) : identity);
    });
    *to[row] = reduce_lanes(total, combine)[0];
  }
}

struct Elementwise {
  Linked::Function* run;
  int sources;
};

template <class F, class... Sources>
constexpr Elementwise describe(Vector (F::*)(Sources...) const) {
  return []<int... n>(std::integer_sequence<int, n...>) {
    return Elementwise{map_rows<F, n...>, sizeof...(n)};
  }(std::make_integer_sequence<int, sizeof...(Sources)>());
}

template <class F>
constexpr Elementwise vectorized(F) {
  return describe(&F::operator());
}

// For the rare functions, which the C library computes one number at a time.
template <float (*kFunction)(float)>
void map_unary(const Linked& in, const Rows& rows) {
  const Matrix to = in.result.at(rows, in.width), a = in.sources[0].at(rows, in.width);
  for (Index row = 0; row < to.rows; ++row) {
    for (Index j = 0; j < to.cols; ++j) to[row][j] = kFunction(a[row][j]);
  }
}

template <float (*kFunction)(float, float)>
void map_binary(const Linked& in, const Rows& rows) {
  const Matrix to = in.result.at(rows, in.width);
  const Matrix a = in.sources[0].at(rows, in.width), b = in.sources[1].at(rows, in.width);
  for (Index row = 0; row < to.rows; ++row) {
    for (Index j = 0; j < to.cols; ++j) to[row][j] = kFunction(a[row][j], b[row][j]);
  }
}

// A rounded product, which the compiler cannot contract with a sum that follows. The two passes
// may fuse a value differently, and the gradient of a maximum needs the same bits from both.
JAXOPS_INLINE Vector times(Vector a, Vector b) { return a * b + 0.0f; }

JAXOPS_INLINE Vector one_where(auto condition) { return condition ? broadcast(1) : Vector{}; }
JAXOPS_INLINE Vector tanh_slope(Vector y) { return (1.0f - y) * (1.0f + y); }
JAXOPS_INLINE Vector logistic_slope(Vector y) { return y * (1.0f - y); }

using V = Vector;

// In the order of `OPS` in program.py.
constexpr Elementwise kElementwise[] = {
    vectorized(kCopy),
    vectorized([](V x) { return round_mantissa(x, 16); }),
    vectorized([](V x) { return from_halves<Float16>(to_halves<Float16>(x)); }),
    vectorized([](V x) { return -x; }),
    vectorized([](V x) { return abs(x); }),
    vectorized([](V x) { return abs(x) > 0.0f ? with_sign_of(x, broadcast(1)) : x; }),
    vectorized([](V x) { return floor(x); }),
    vectorized([](V x) { return -floor(-x); }),
    vectorized([](V x) { return round(x); }),
    vectorized([](V x) { return sqrt(x); }),
    vectorized([](V x) { return 1.0f / sqrt(x); }),
    vectorized([](V x) { return exp(x); }),
    vectorized([](V x) { return expm1(x); }),
    vectorized([](V x) { return log(x); }),
    vectorized([](V x) { return log1p(x); }),
    vectorized([](V x) { return tanh(x); }),
    vectorized([](V x) { return logistic(x); }),
    vectorized([](V x) { return erf(x); }),
    vectorized([](V x) { return erfc(x); }),
    vectorized([](V a, V b) { return a + b; }),
    vectorized([](V a, V b) { return a - b; }),
    vectorized([](V a, V b) { return a * b; }),
    vectorized([](V a, V b) { return a / b; }),
    vectorized([](V a, V b) { return maximum(a, b); }),
    vectorized([](V a, V b) { return minimum(a, b); }),
    vectorized([](V a, V b) { return one_where(a == b); }),
    vectorized([](V a, V b) { return one_where(a != b); }),
    vectorized([](V a, V b) { return one_where(a < b); }),
    vectorized([](V a, V b) { return one_where(a <= b); }),
    vectorized([](V which, V if_zero, V otherwise) { return which == 0.0f ? if_zero : otherwise; }),
    vectorized([](V g, V y) { return g * tanh_slope(y); }),
    vectorized([](V g, V y) { return g * logistic_slope(y); }),
    // The fused operations of fusion.py.
    vectorized([](V a, V b, V c) { return a + b + c; }),
    vectorized([](V a, V b, V c) { return times(a, b) + c; }),
    vectorized([](V a, V b, V c, V d) { return times(a, b) + times(c, d); }),
    vectorized([](V a, V b, V y) { return a * b * tanh_slope(y); }),
    vectorized([](V a, V b, V y) { return a * b * logistic_slope(y); }),
    {map_unary<cbrtf>, 1},
    {map_unary<exp2f>, 1},
    {map_unary<sinf>, 1},
    {map_unary<cosf>, 1},
    {map_unary<tanf>, 1},
    {map_unary<asinf>, 1},
    {map_unary<acosf>, 1},
    {map_unary<atanf>, 1},
    {map_unary<sinhf>, 1},
    {map_unary<coshf>, 1},
    {map_unary<asinhf>, 1},
    {map_unary<acoshf>, 1},
    {map_unary<atanhf>, 1},
    {map_binary<fmodf>, 2},
    {map_binary<powf>, 2},
    {map_binary<atan2f>, 2},
};

}  // namespace

int count_sources(Op op) {
  const Index n = op - kFirstElementwise;
  return n < std::ssize(kElementwise) ? kElementwise[n].sources : 0;
}

Linked::Function* function_of(Op op, Type type) {
  switch (op) {
    case kProduct:
    case kTransposedProduct:
    case kSumOuter:
    case kSumLagged:
      return nullptr;
    case kLoad:
    case kStore: {
      Linked::Function* move = nullptr;
      with_float_type(type, [&]<class T>(T) { move = op == kLoad ? load_rows<T> : store_rows<T>; });
      return move;
    }
    case kBroadcast:
      return broadcast_rows;
    case kReduceSum:
      return reduce_rows<kReduceSum>;
    case kReduceMax:
      return reduce_rows<kReduceMax>;
    case kReduceMin:
      return reduce_rows<kReduceMin>;
    default:
      return kElementwise[op - kFirstElementwise].run;
  }
}

}  // namespace jaxops::recurrent

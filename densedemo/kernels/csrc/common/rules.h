// The optimizers' arithmetic, for every core. To add one, write its rule and list it in Rules.
// kernels/rules.py has their names and the widths of their state.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "errors.h"

namespace densedemo {

constexpr int kMaxStates = 2;  // matrices of optimizer state that a shard can have

// The numbers of one step. Gradients are multiplied by `scale` before a rule sees them. Adam's `rate` is
// bias-corrected.
struct Step {
  float rate, scale, one_minus_beta1, one_minus_beta2, epsilon;
  float l1, twice_l2;  // penalties
  float decay;         // the part of itself that a weight loses
};

// The host's settings are the fields of Step without the scale, which on a GPU only the device knows.
constexpr int64_t kSettings = sizeof(Step) / sizeof(float) - 1;

inline Step StepFrom(const float* settings, float scale = 0) {
  return {settings[0], scale, settings[1], settings[2], settings[3], settings[4], settings[5], settings[6]};
}

// The properties that a rule has unless it overrides them. Each rule also defines kName, and StepColumn(step, gradient,
// weight, first state, second state).
struct RuleDefaults {
  static constexpr int kColumnStates = 0;   // matrices as wide as the table
  static constexpr bool kRowState = false;  // one more matrix, one float wide, for the rule's StepRow
  static constexpr bool kEveryRow = false;  // whether rows outside the batch move too
  static constexpr bool kProximal = false;  // whether it applies the penalties itself
};

DD_INLINE float WithPenalty(const Step& step, float gradient, float weight) {
  return gradient + step.twice_l2 * weight;
}

// A rule's step, with the L2 penalty and weight decay that all rules share.
template <typename Rule>
DD_INLINE void StepWeight(const Step& step, float gradient, float& weight, float& first, float& second) {
  if constexpr (!Rule::kProximal) {
    gradient = WithPenalty(step, gradient, weight);
    weight -= step.decay * weight;
  }
  Rule::StepColumn(step, gradient, weight, first, second);
}

struct Sgd : RuleDefaults {
  static constexpr const char* kName = "sgd";
  DD_INLINE static void StepColumn(const Step& step, float gradient, float& weight, float&, float&) {
    weight -= step.rate * gradient;
  }
};

struct Adagrad : RuleDefaults {
  static constexpr const char* kName = "adagrad";
  static constexpr int kColumnStates = 1;
  DD_INLINE static void StepColumn(const Step& step, float gradient, float& weight, float& squares, float&) {
    squares += gradient * gradient;
    weight -= step.rate * gradient / sqrtf(squares + step.epsilon);
  }
};

struct RowwiseAdagrad : Sgd {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr bool kRowState = true;
  // Returns the rate for this row's columns.
  DD_INLINE static float StepRow(const Step& step, float mean_square, float& squares) {
    squares += mean_square;
    return step.rate / sqrtf(squares + step.epsilon);
  }
};

struct LazyRmsprop : RuleDefaults {
  static constexpr const char* kName = "lazy_rmsprop";
  static constexpr int kColumnStates = 1;
  DD_INLINE static void StepColumn(const Step& step, float gradient, float& weight, float& velocity, float&) {
    velocity += (gradient * gradient - velocity) * step.one_minus_beta2;
    weight -= step.rate * gradient / (sqrtf(velocity) + step.epsilon);
  }
};

struct LazyAdam : RuleDefaults {
  static constexpr const char* kName = "lazy_adam";
  static constexpr int kColumnStates = 2;
  DD_INLINE static void StepColumn(const Step& step, float gradient, float& weight, float& momentum, float& velocity) {
    momentum += (gradient - momentum) * step.one_minus_beta1;
    velocity += (gradient * gradient - velocity) * step.one_minus_beta2;
    weight -= step.rate * momentum / (sqrtf(velocity) + step.epsilon);
  }
};

struct Adam : LazyAdam {
  static constexpr const char* kName = "adam";
  static constexpr bool kEveryRow = true;
};

struct Ftrl : RuleDefaults {
  static constexpr const char* kName = "ftrl";
  static constexpr int kColumnStates = 2;
  static constexpr bool kProximal = true;
  static constexpr float kFirstSquares = 0.1f;
  DD_INLINE static void StepColumn(const Step& step, float gradient, float& weight, float& squares, float& linear) {
    if (!(step.rate > 0)) return;
    const float before = sqrtf(squares + kFirstSquares);
    squares += gradient * gradient;
    const float after = sqrtf(squares + kFirstSquares);
    // after - before, in a form that does not cancel
    linear += gradient - gradient * gradient / (after + before) / step.rate * weight;
    const float clipped = linear < -step.l1 ? -step.l1 : linear > step.l1 ? step.l1 : linear;
    weight = (clipped - linear) / (after / step.rate + step.twice_l2);
  }
};

struct RuleChoice {
  int number;
  bool every_row;
};

template <typename... All>
struct RuleList {
  static_assert(((All::kColumnStates + All::kRowState <= kMaxStates) && ...));

  // Calls body(rule).
  template <typename Body>
  static void With(int number, Body body) {
    ((number-- == 0 ? body(All()) : void()), ...);
  }

  // Finds a rule by name, and checks that a shard with these widths has the state that it needs.
  static RuleChoice Choose(const char* name, int64_t width, const std::vector<int64_t>& state_widths) {
    struct Facts {
      const char* name;
      int column_states;
      bool row_state, every_row;
    };
    int number = 0;
    for (const Facts& rule : {Facts{All::kName, All::kColumnStates, All::kRowState, All::kEveryRow}...}) {
      if (!std::strcmp(name, rule.name)) {
        std::vector<int64_t> needed(rule.column_states, width);
        if (rule.row_state) needed.push_back(1);
        if (needed != state_widths) throw Error(Status::kWrongState, "another optimizer has taken over this table");
        return {number, rule.every_row};
      }
      ++number;
    }
    throw Error(Status::kInvalidArgument, std::string("the kernels have no optimizer called ") + name);
  }
};

using Rules = RuleList<Sgd, Adagrad, RowwiseAdagrad, Ftrl, LazyRmsprop, LazyAdam, Adam>;

}  // namespace densedemo

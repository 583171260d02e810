// lm INPUT.npy EXPECTED.npy: runs the network once, judges the result by crosskern's default rule, and prints times.
// Exit status: 0 it is right; 1 it is wrong; 2 bad usage or an unusable file; 3 memory ran out.
#include <math.h>
#include <time.h>

#include "network.h"
#include "npy.h"
#include "state.h"

extern "C" int dlk_model_run_steps(const void* const*, void* const*, int64_t*, const crosskern_context*, int, int);

namespace {

constexpr double kRtol = 1e-4, kAtol = 1e-4, kMaxIncorrectPercent = 0.1;

// A step with its source layers, or all the steps of a loop.
struct Steps {
  int first, last;
  const char* label;
};

const std::vector<Steps> kSteps = {
#include DLK_LAYERS
};

double microseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return double(now.tv_sec) * 1e6 + double(now.tv_nsec) / 1e3;
}

npy::Shape shape_of(const crosskern_tensor& tensor) { return {tensor.shape, tensor.shape + tensor.rank}; }

npy::Shape squeezed(npy::Shape shape) {
  shape.erase(std::remove(shape.begin(), shape.end(), 1u), shape.end());
  return shape;
}

std::string describe(const npy::Shape& shape) {
  std::string text;
  for (uint64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

npy::Array load(const char* path) {
  npy::Array array;
  if (const char* error = npy::read(path, array)) {
    fprintf(stderr, "error: cannot read %s: %s\n", path, error);
    exit(2);
  }
  return array;
}

// NaN matches only NaN, and an infinity only itself.
double difference(float actual, float expected) {
  if (actual == expected || (isnan(actual) && isnan(expected))) return 0;
  return isfinite(actual) && isfinite(expected) ? fabs(double(actual) - double(expected)) : double(INFINITY);
}

bool judge(const std::vector<float>& actual, const npy::Array& expected) {
  if (const npy::Shape shape = shape_of(dlk::output()); shape != expected.shape || expected.type != "f4") {
    printf("Comparison failed: the output is f4%s, but %s%s is expected\n", describe(shape).c_str(),
           expected.type.c_str(), describe(expected.shape).c_str());
    return false;
  }
  size_t incorrect = 0, first = 0;
  double largest = 0;
  bool lost_finite = false;
  for (size_t i = 0; i < actual.size(); ++i) {
    const float wanted = expected.values[i];
    const double error = difference(actual[i], wanted);
    largest = std::max(largest, error);
    lost_finite |= isfinite(wanted) && !isfinite(actual[i]);
    if (error > kAtol + (isfinite(wanted) ? kRtol * fabs(double(wanted)) : 0) && incorrect++ == 0) first = i;
  }
  const bool passed =
      !incorrect || (!lost_finite && 100 * double(incorrect) / double(actual.size()) < kMaxIncorrectPercent);
  printf("Comparison %s: %zu of %zu values incorrect, largest difference %g", passed ? "succeeded" : "failed",
         incorrect, actual.size(), largest);
  if (incorrect) printf(", first at index %zu: %.9g, expected %.9g", first, actual[first], expected.values[first]);
  puts("");
  return passed;
}

// Runs the network a step at a time, and returns the time of each.
std::vector<double> run(dlk::State& state, const void* input, void* output) {
  state.outputs[dlk::kLayerCount] = output;
  std::vector<double> times(kSteps.size());
  for (int step = 0; step < int(times.size()); ++step) {
    const double start = microseconds();
    if (const int status = dlk_model_run_steps(&input, state.outputs, nullptr, &state.context, kSteps[step].first,
                                               kSteps[step].last)) {
      fprintf(stderr, "error: %s\n", dlk_model_error(status));
      exit(2);
    }
    times[step] = microseconds() - start;
  }
  dlk::save_layers(state, input);
  return times;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    fputs("usage: lm INPUT.npy EXPECTED.npy\n", stderr);
    return 2;
  }
  const npy::Array input = load(arguments[1]), expected = load(arguments[2]);
  if (const npy::Shape shape = shape_of(dlk::input()); squeezed(input.shape) != squeezed(shape)) {
    fprintf(stderr, "error: %s has the shape %s, but the network takes %s\n", arguments[1],
            describe(input.shape).c_str(), describe(shape).c_str());
    return 2;
  }

  const double start = microseconds();
  void* network = network_create();
  if (!network_init(network)) {
    fputs("error: the network did not start\n", stderr);
    return 3;
  }
  const double init_time = microseconds() - start;
  std::vector<float> actual(dlk::output().size / sizeof(float), NAN);  // a value that is never written fails
  const std::vector<double> times = run(*static_cast<dlk::State*>(network), input.values.data(), actual.data());
  network_delete(network);

  const bool passed = judge(actual, expected);
  double run_time = 0;
  for (double time : times) run_time += time;
  printf("TotalInitTime %.0f\nTotalRunTime %.0f\n", ceil(init_time), ceil(run_time));
  for (size_t step = 0; step < times.size(); ++step) printf("  %10.1f  %s\n", times[step], kSteps[step].label);
  return passed ? 0 : 1;
}

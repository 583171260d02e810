// The level jumps to each sample that is above it, and otherwise decays.
#include <math.h>
#include <stdint.h>

static void follow_peaks(const float* x, int rows, int length, float decay, float* levels, int32_t* peaks) {
  for (int row = 0; row < rows; ++row) {
    float level = 0;
    peaks[row] = 0;
    for (int i = 0; i < length; ++i) {
      const float size = fabsf(*x++);
      level *= decay;
      if (size > level) {
        level = size;
        ++peaks[row];
      }
      *levels++ = level;
    }
  }
}

// Calls the code that emx-onnx-cgen generates from examples/digits_cnn, which takes one picture at a time.
void model(const float image[1][1][8][8], float logits[1][10], float probabilities[1][10]);

enum { BATCH = CROSSKERN_INPUT_0_DIM_0 };
_Static_assert(CROSSKERN_INPUT_0_SIZE == sizeof(float[BATCH][1][8][8]), "the suite is for another model");

int crosskern_run(const void* const* inputs, void* const* outputs) {
  const float (*images)[1][8][8] = inputs[0];
  float (*logits)[10] = outputs[0];
  float (*probabilities)[10] = outputs[1];
  for (int n = 0; n < BATCH; n++) model(images + n, logits + n, probabilities + n);
  return 0;
}

"""The catalogue's optimisers, against TensorFlow's operators where it has them, or else their formulas."""

import numpy as np

from tests.support.catalogue import check, each, example, uniform
from tests.support.tables import row, verdicts

VAR, M, GRAD = (uniform(2, 5, seed=n) for n in range(3))
V, LARGEST = (uniform(2, 5, low=0.1, high=2, seed=n) for n in (3, 4))
LR, DECAY, BETA1, BETA2, EPSILON = np.float32([[0.3], [0.2], [0.8], [0.6], [0.05]])
SETTINGS = {"lr": 0.3, "weight_decay": 0.2, "beta1": 0.8, "beta2": 0.6, "eps": 0.05}
ADAM = (VAR, M, V, BETA1**3, BETA2**3, LR, BETA1, BETA2, EPSILON, GRAD)
ADAM_W = (VAR, M, V, BETA1**2, BETA2**2, LR, DECAY, BETA1, BETA2, EPSILON, GRAD)
FUSED = (GRAD, V, M, VAR, LR, BETA1, np.float32(0.7), BETA2, np.float32(0.9))


def like_tensorflow(operator, theirs, states, *inputs, outputs=None, **attributes):
    """The first `states` inputs are variables."""

    def expected(*values):
        import tensorflow as tf

        variables = [tf.Variable(x) for x in values[:states]]
        others = [tf.constant(x.squeeze()) for x in values[states:]]
        getattr(tf.raw_ops, f"ResourceApply{theirs}").__wrapped__(*(x.handle for x in variables), *others, **attributes)
        return [x.numpy() for x in variables[:outputs]]

    return example(operator, *inputs, expected=expected, **attributes)


def third_adam_w_step(grad, largest=0):
    """With SETTINGS, as Loshchilov and Hutter give it."""
    m, v = 0.8 * M + 0.2 * grad, 0.6 * V + 0.4 * grad**2
    largest = np.maximum(largest, v)
    return VAR - 0.3 * (m / (1 - 0.8**3) / (np.sqrt(largest / (1 - 0.6**3)) + 0.05) + 0.2 * VAR), m, v, largest


def fused_step(decay):
    m, v = 0.8 * M + 0.7 * GRAD, 0.6 * V + 0.9 * GRAD**2
    return lambda *_: (v, m, VAR - 0.3 * m / (np.sqrt(v) + 0.05) - 0.3 * decay * VAR)


EXAMPLES = [
    like_tensorflow("apply_gradient_descent", "GradientDescent", 1, VAR, LR.reshape(1, 1, 1), GRAD),
    *(
        like_tensorflow(operator, theirs, 2, VAR, M, LR, GRAD, BETA1, use_nesterov=is_nesterov)
        for operator, theirs in {
            "apply_momentum": "Momentum",
            "apply_keras_momentum": "KerasMomentum",
            "inplace_apply_keras_momentum": "KerasMomentum",
        }.items()
        for is_nesterov in (False, True)
    ),
    like_tensorflow("apply_adagrad_d", "Adagrad", 2, VAR, V, LR, GRAD),
    like_tensorflow("apply_adagrad_d", "Adagrad", 2, VAR, V, LR, GRAD, update_slots=False),
    like_tensorflow("apply_ftrl", "Ftrl", 3, VAR, V, M, GRAD, LR, np.float32(1.5), DECAY, -BETA2, outputs=1),
    like_tensorflow("apply_adam", "Adam", 3, VAR.astype(np.float16), *ADAM[1:], outputs=1),
    like_tensorflow("apply_adam_d", "Adam", 3, *ADAM),
    like_tensorflow("apply_adam_d", "Adam", 3, *ADAM, use_nesterov=True),
    example("apply_adam_w", *ADAM_W, LARGEST, expected=lambda *_: third_adam_w_step(GRAD)[:3]),
    example(
        "apply_adam_w",
        *(*ADAM_W, LARGEST),
        amsgrad=True,
        maximize=True,
        expected=lambda *_: third_adam_w_step(-GRAD, LARGEST)[:3],
    ),
    example(
        "apply_adam_w_v2",
        *(VAR, M, V, GRAD, np.float32([2]), LARGEST),
        **SETTINGS,
        expected=lambda *_: (*third_adam_w_step(GRAD)[:3], LARGEST),
    ),
    example(
        "apply_adam_w_v2",
        *(VAR, M, V, GRAD, np.int64([2]), LARGEST),
        **SETTINGS,
        amsgrad=True,
        maximize=True,
        expected=lambda *_: third_adam_w_step(-GRAD, LARGEST),
    ),
    example("adam_apply_one", *FUSED, EPSILON, expected=fused_step(0)),
    example("adam_apply_one_with_decay", *FUSED, DECAY, EPSILON, expected=fused_step(0.2)),
    example("adam_apply_one_with_decay_assign", *FUSED, DECAY, EPSILON, expected=fused_step(0.2)),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


def test_a_coefficient_is_one_number(tmp_path):
    (found,) = verdicts(tmp_path, row("a", "apply_gradient_descent", (3,), (3,), (3,))).values()
    assert found.status == "GOLDEN_FAILURE" and "not of shape [3]" in found.result.message

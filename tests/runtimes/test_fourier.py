import numpy as np

from crosskern import verify
from tests.support.models import crosskern
from tests.support.sequences import parsed


def test_a_recorded_transform_of_400_values_is_accurate(tmp_path):
    text = "net (float[1, 560, 1] x) => (float[1, 2, 201, 2] y) { y = STFT(x, step, window, length) }"
    model = parsed(tmp_path / "m.onnx", text, step=160, window=np.hanning(400), length=400)
    crosskern("record", model, "-o", tmp_path / "suite")
    x, y = (np.load(tmp_path / f"suite/case0/{role}_0.npy") for role in ("input", "output"))
    exact = np.fft.rfft(np.stack([x.ravel()[:400], x.ravel()[160:]]) * np.hanning(400))
    np.testing.assert_allclose(y[0] @ [1, 1j], exact, 0, 5e-6)
    assert verify(tmp_path / "suite").exit_status == 0

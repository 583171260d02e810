import pytest


@pytest.fixture(scope="module", params=["keras", "tf_keras"])
def keras(request):
    """Keras 3 and, where tf-keras is installed, Keras 2."""
    if request.param == "tf_keras":
        return pytest.importorskip("tf_keras")
    import keras

    return keras

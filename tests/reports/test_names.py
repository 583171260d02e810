"""Long names are shortened to the part that tells them apart."""

import pytest

from crosskern.reports.names import short_names, shorten_quoted

FUSED = [f"net/activation_{n}/Relu;" + "net/batch_normalization/FusedBatchNormV3;" * 9 for n in range(30)]
NESTED = [
    f"/model/language_model/decoder/layers.{n}/self_attention/{part}_projection/linear/MatMul"
    for n in range(24)
    for part in ("query", "key", "value")
]
MIDDLE = [f"{'a' * 200}{n}{'b' * 200}" for n in range(120)]
SCATTERED = [f"{'a' * 99}{n}{'b' * 99}{m}{'c' * 99}" for n in range(12) for m in range(12)]
PREFIXES = ["a" * n for n in range(1, 400)]


@pytest.mark.parametrize("width", [12, 24, 48])
@pytest.mark.parametrize("names", [FUSED, NESTED, MIDDLE, SCATTERED, PREFIXES], ids=range(5))
def test_short_names_fit_and_stay_distinct(names, width):
    short = short_names(names, width)
    assert len(set(short.values())) == len(names) and max(map(len, short.values())) <= width
    assert all(short[name] == name for name in names if len(name) <= width)


def test_the_part_that_differs_is_kept():
    assert short_names(FUSED)[FUSED[12]] == "net/activation_12/Relu;..."
    assert short_names(NESTED[:3], 40)[NESTED[1]] == ".../key_projection/linear/MatMul"
    short = short_names(NESTED)[NESTED[3 * 17 + 1]]
    assert "layers.17" in short and "key_projection" in short
    assert "a117b" in short_names(MIDDLE)[MIDDLE[117]]


def test_a_signature_keeps_its_start():
    name = "void at::native::vectorized_elementwise_kernel<4, AddFunctor<float>>(int, float)"
    assert short_names([name], 30)[name] == "void at::native::vectorized..."


def test_a_name_is_shortened_only_where_it_is_quoted():
    name = FUSED[0]
    text = shorten_quoted(f"{name!r} is wrong; try --dump-layer {name}", short_names([name]))
    assert text == f"'net/activation_0/Relu;...' is wrong; try --dump-layer {name}"

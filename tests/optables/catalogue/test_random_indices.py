"""A row may leave its indices to chance: they become valid. Those that it states are judged as they are."""

import numpy as np
import pytest

from crosskern.optables.hooks import Hooks
from crosskern.optables.reference import make_inputs
from crosskern.optables.table import read_table
from tests.support.tables import assert_all_pass, row, verdicts, write_table

X, CACHE = (6, 4), (3, 2, 9, 4)
TYPES = {"f": "float32", "h": "float16", "i": "int32", "l": "int64", "c": "int8", "b": "bool"}


def case(operator, types, *shapes, outputs=None, ranges=((-30, 30),), **attributes):
    """`types` has a letter for each argument."""
    cells = {"attributes": attributes, "input_data_ranges": ranges, "absolute_precision": 1e-4}
    if outputs:
        cells["output_shapes"] = outputs
    return row(operator, operator, *shapes, dtypes=tuple(TYPES[x] for x in types), **cells)


def drawn(folder, cells, seed=0):
    (one,) = read_table(write_table(folder / "cases.csv", cells)).rows
    return make_inputs(one, Hooks(), seed).storages


ROWS = [
    case("broadcast_gradient_args", "ii", (9,), (7,)),
    case("bucketize_v2", "ff", X, (7,)),
    case("concat_offset", "ii", (), ((3,), (3,)), N=2),
    case("dynamic_stitch", "if", ((2, 2), (3,)), ((2, 2, 4), (3, 4)), outputs=((5, 4),), N=2),
    case("embedding_bag", "fii", X, (9,), (4,), mode="max", include_last_offset=True),
    case("embedding_dense_grad", "fi", X, (6,), num_weights=5, scale_grad_by_freq=True),
    case("embedding_dense_grad_v2", "fii", X, (6,), (6,), num_weights=5),
    case("gather_elements", "fi", X, X, dim=1),
    case("gather_nd", "fi", CACHE, (5, 3)),
    case("gather_v2", "fii", X, (5,), (1,)),
    case("index", "flll", CACHE, (4,), (4,), ((5,), (5,))),
    case("index_fill", "fif", X, (2,), (1,), dim=0),
    case("index_put_v2", "fflll", CACHE, (4, 9, 4), (2,), (2,), ((4,), (4,))),
    case("index_put_with_sort_v2", "fiif", CACHE, (5,), (5,), (5, 2, 4), indexed_sizes=[1, 0, 1, 0]),
    case("inplace_add", "fif", X, (5,), (5, 4)),
    case("inplace_index_add", "fif", X, (9,), (9, 4), axis=0),
    case("inplace_sub", "fif", X, (5,), (5, 4)),
    case("map_index", "ii", (3,), (12,)),
    case("masked_scatter", "fbf", X, X, (5,)),
    case("masked_scatter_with_position", "fblf", X, (6, 1), (6, 1), (9,)),
    case("quant_update_scatter", "cihf", CACHE, (3,), (3, 2, 2, 4), (4,), reduce="update"),
    case("repeat_interleave", "fi", X, (4,), outputs=((6, 11),), axis=1),
    case("repeat_interleave_grad", "fi", X, (4,), axis=0),
    case("scatter", "fif", CACHE, (9, 2), (9, 2, 2, 4), reduce="update", axis=-2),
    case("scatter_add", "fif", X, (9,), (9, 4)),
    case("scatter_add_with_sorted", "ffii", X, (9, 4), (9,), (9,)),
    case("scatter_elements", "fif", X, (5, 4), (5, 4)),
    case("scatter_elements_v2", "fif", X, (9, 4), (9, 4), reduction="add"),
    case("scatter_nd", "ifi", (9, 1), (9, 4), (2,), shape=X),
    *(case(f"scatter_nd_{how}", "fif", X, (20, 2), (20,)) for how in ("max", "min", "update")),
    case("scatter_update", "fif", X, (6,), X),
    case("segment_sum", "fi", X, (6,), outputs=((3, 4),)),
    case("sparse_segment_mean", "fii", X, (9,), (9,)),
    case("sparse_slice", "lflll", (9, 2), (9,), (2,), (2,), (2,), start=[0, 1]),
    case("sparse_to_dense", "iiff", (20, 2), (2,), (20,), (), output_shape=X),
    case("unsorted_segment_min", "fii", X, (6,), (), num_segments=2),
    case("unsorted_segment_sum", "fii", X, (6,), ()),
]
NAMED = {cells["op_name"]: cells for cells in ROWS}


def test_random_values_suit_the_operator(tmp_path):
    assert_all_pass(verdicts(tmp_path, *ROWS))


def test_empty_tensors(tmp_path):
    rows = [
        case("gather_v2", "fi", X, (0,), axis=1),
        case("gather_nd", "fi", X, (0, 1)),
        case("inplace_add", "fif", (0, 4), (0,), (0, 4)),
        case("inplace_sub", "fif", (6, 0), (2,), (2, 0)),
        case("masked_scatter", "fbf", (0, 4), (0, 4), (3,)),
        case("mirror_pad", "f", (0, 4), paddings=[[0, 0], [1, 2]], mode="REFLECT"),
        case("pad", "f", (0, 4), paddings=[[1, 0], [1, 2]]),
        case("scatter_add_with_sorted", "ffii", (6, 0), (2, 0), (2,), (2,)),
        case("scatter_elements", "fif", X, (0, 4), (0, 4)),
        case("scatter_nd_add", "fif", X, (0, 1), (0, 4)),
        case("scatter_update", "fif", X, (0,), (0, 4)),
        case("segment_sum", "fi", (0, 4), (0,)),
        case("unsorted_segment_sum", "fi", (0, 4), (0,), num_segments=3),
    ]
    assert_all_pass(verdicts(tmp_path, *rows))


@pytest.mark.parametrize("seed", range(3))
def test_no_place_is_replaced_twice(tmp_path, seed):
    for name in ("scatter_update", "scatter_nd_update"):
        indices = drawn(tmp_path, NAMED[name], seed)[1]
        assert len(np.unique(indices, axis=0)) == len(indices)
    assert all(len(set(line % 6)) == 5 for line in drawn(tmp_path, NAMED["scatter_elements"], seed)[1].T)
    assert len({(item, start + n) for item, start in drawn(tmp_path, NAMED["scatter"], seed)[1] for n in (0, 1)}) == 18


def test_a_valid_range_is_kept(tmp_path):
    assert set(drawn(tmp_path, case("gather_elements", "fi", X, X, ranges=((2, 3),)))[1].ravel()) == {2, 3}


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (case("gather_nd", "fi", X, (1, 2), indices=[[0, 4]]), "an index is not within 0 to 3"),
        (case("gather_nd", "fi", X, (1, 2), indices=[[-1, 0]]), "an index is not within 0 to 5"),
        (case("gather_v2", "f", X, indices=[-1], axis=0), "out of range"),
        (case("segment_sum", "f", X, segment_ids=[0, 1, 0, 1, 2, 2]), "not sorted"),
        (case("unsorted_segment_sum", "f", X, segment_ids=[0, 1, 0, 1, 2, 3], num_segments=3), "not below 3"),
        (case("scatter", "fif", CACHE, (3,), (3, 2, 2, 4), indices=[0, 8, 0], axis=2), "not within 0 to 8"),
        (case("dynamic_stitch", "if", ((2,),), ((2, 4),), outputs=(X,)), "leaves it undefined"),
        (case("mirror_pad", "f", X, paddings=[[0, 0], [4, 0]], mode="REFLECT"), "at most 3 to mirror"),
        (case("split", "if", (), X, split_dim=0, num_split=4), "do not make 4 equal parts"),
        (case("gather_elements", "fi", X, X, dim=2), "out of range"),
    ],
)
def test_what_the_operator_does_not_define_is_refused(tmp_path, cells, words):
    (found,) = verdicts(tmp_path, cells).values()
    assert found.status == "GOLDEN_FAILURE" and words in found.result.message

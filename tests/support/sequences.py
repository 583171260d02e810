"""Small models with open dimensions, loops and caches, written in ONNX's text format."""

import numpy as np
import onnx

from tests.support.models import normal, run_onnxruntime

STATE = {"past.*": "present.*"}
DIMS = {"tokens": (1, 12), "past": (0, 40)}
VOCABULARY, HEADS, GROUPS, DEPTH = 50, 4, 2, 16


def parsed(path, text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19]> {text}')
    arrays = ((name, np.asarray(value)) for name, value in constants.items())
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.astype("f4") if x.dtype == float else x, name) for name, x in arrays
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def _heads(role, count, is_rotated):
    plain = f"#1 = MatMul(x, w#) #2 = Reshape(#1, by_{count}) #3 = Transpose<perm=[0,2,1,3]>(#2) "
    rotated = """#a, #b = Split<axis=-1, num_outputs=2>(#3) #n = Neg(#b) #r = Concat<axis=-1>(#n, #a)
        #c = Mul(#3, cos) #s = Mul(#r, sin) # = Add(#c, #s)"""
    return (plain + (rotated if is_rotated else "# = Identity(#3)")).replace("#", role)


def language_model(path):
    """One layer as PyTorch exports it: RMS norm, rotary positions, grouped heads, a causal mask and a cache."""
    cache, width = f"float[1, {GROUPS}, past, {DEPTH}]", HEADS * DEPTH
    text = f"""lm (int64[1, tokens] input_ids, int64[1, total] attention_mask, {cache} "past.k", {cache} "past.v")
        => (float[1, tokens, {VOCABULARY}] logits, float[1, ?, ?, ?] "present.k", float[1, ?, ?, ?] "present.v") {{
        e = Gather(table, input_ids) square = Mul(e, e) mean = ReduceMean(square, last)
        root = Sqrt(mean) x = Div(e, root)
        before = Shape("past.k") first = Gather(before, two) given = Shape(input_ids) count = Gather(given, one)
        total = Add(first, count) positions = Range(first, total, one)
        cos = Gather(coss, positions) sin = Gather(sins, positions)
        {_heads("q", "heads", True)} {_heads("k", "groups", True)} {_heads("v", "groups", False)}
        "present.k" = Concat<axis=2>("past.k", k) "present.v" = Concat<axis=2>("past.v", v)
        k5 = Unsqueeze("present.k", third) k6 = Expand(k5, repeats) k7 = Reshape(k6, all_heads)
        keys = Transpose<perm=[0,1,3,2]>(k7)
        v5 = Unsqueeze("present.v", third) v6 = Expand(v5, repeats) values = Reshape(v6, all_heads)
        columns = Range(zero, total, one) rows = Unsqueeze(positions, last) is_earlier = LessOrEqual(columns, rows)
        is_real = Cast<to=9>(attention_mask) is_seen = And(is_earlier, is_real) mask = Where(is_seen, nothing, lowest)
        products = MatMul(q, keys) scaled = Div(products, three) scores = Add(scaled, mask) weights = Softmax(scores)
        heads = MatMul(weights, values) by_token = Transpose<perm=[0,2,1,3]>(heads) joined = Reshape(by_token, flat)
        logits = MatMul(joined, wo)
    }}"""
    angles = np.tile(np.arange(64)[:, None] * 100.0 ** -np.linspace(0, 1, DEPTH // 2), 2)
    widths = {"wq": width, "wk": GROUPS * DEPTH, "wv": GROUPS * DEPTH, "wo": VOCABULARY}
    weights = {name: normal(width, count, seed=n) / 6 for n, (name, count) in enumerate(widths.items())}
    shapes = {"by_heads": [1, -1, HEADS, DEPTH], "by_groups": [1, -1, GROUPS, DEPTH], "flat": [1, -1, width]}
    shapes |= {"all_heads": [1, HEADS, -1, DEPTH], "repeats": [1, 1, HEADS // GROUPS, 1, 1], "last": [-1], "third": [2]}
    numbers = {"zero": 0, "one": 1, "two": 2, "three": 3.0, "nothing": 0.0, "lowest": -np.inf}
    tables = {"table": normal(VOCABULARY, width, seed=9), "coss": np.cos(angles), "sins": np.sin(angles)}
    return parsed(path, text, **weights, **shapes, **numbers, **tables)


def logits(path, ids):
    """By ONNX Runtime, for all the tokens at once."""
    empty = np.zeros((1, GROUPS, 0, DEPTH), np.float32)
    ids = np.array([ids])
    return run_onnxruntime(path, {"input_ids": ids, "attention_mask": ids * 0 + 1, "past.k": empty, "past.v": empty})[0]


def looping_model(path):
    """A loop that data stops, with a branch inside it; and a result whose length data decides."""
    text = """net (float[N, 20] x, int64 trips) => (float[N, 20] y, float[?, 20] kept) {
        ["repeat"] y = Loop(trips, yes, x) <body = step
            (int64 i, bool on, float[?, 20] v) => (bool again, float[?, 20] next) {
            ["inner product"] product = MatMul(v, w)
            parity = Mod(i, two) is_odd = Cast<to=9>(parity) again = Identity(on)
            next = If(is_odd) <
                then_branch = odd () => (float[?, 20] a) { a = Tanh(product) },
                else_branch = even () => (float[?, 20] b) { bent = Sin(product) b = Sub(bent, x) }>
        }>
        first = Gather<axis=1>(x, two) is_kept = Greater(first, nothing) ["select"] kept = Compress<axis=0>(y, is_kept)
    }"""
    return parsed(path, text, w=normal(20, 20) / 9, yes=True, two=2, nothing=0.0)


def looping_case(path, rows, trips):
    inputs = [normal(rows, 20, seed=rows), np.array(trips)]
    return inputs, run_onnxruntime(path, dict(zip(("x", "trips"), inputs, strict=True)))
